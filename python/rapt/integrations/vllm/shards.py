"""Decode context parallelism. It does not import vLLM.

The ranks of a group have one KV head and their own query heads, and store its tokens in turns. Each attends to its
share of the earlier keys for all of them, and to the step's new keys for its own heads.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rapt.distributed import _merged
from rapt.integrations.vllm.layer import Layer, Step


def objection(vllm_config: Any, has_window: bool) -> str | None:
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    replicas = parallel.tensor_parallel_size // (1 if model.use_mla else model.get_total_num_kv_heads())
    lacks = {
        "a window": has_window,
        "ALiBi": model.uses_alibi,
        "a drafter": vllm_config.speculative_config is not None,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "groups that span KV heads": not replicas or replicas % parallel.decode_context_parallel_size,
    }
    return next((f"it has decode context parallelism with {what}" for what, has in lacks.items() if has), None)


@dataclass(frozen=True)
class Shard:
    group: dist.ProcessGroup
    parallel_config: Any  # a connector may change it once the model is built

    def earlier_keys(self, step: Step) -> Tensor:
        """How many of each request's this rank has."""
        turn = self.parallel_config.cp_kv_cache_interleave_size
        before, lap = (step.seq_lens - step.query_start_loc.diff()).clamp(min=0), turn * self.group.size()
        own: Tensor = before // lap * turn + (before % lap - turn * self.group.rank()).clamp(0, turn)
        return own

    def _exchanged(self, x: Tensor) -> Tensor:
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=self.group)
        return received

    def attend(
        self, layer: Layer, qkv: list[Tensor], cache: Tensor, step: Step, scales: tuple[Tensor, Tensor], earlier: Tensor
    ) -> Tensor:
        (q, k, v), ranks = qkv, self.group.size()
        queries = self._exchanged(q.expand(ranks, *q.shape)).transpose(0, 1).flatten(1, 2)
        outs = q.new_empty(*queries.shape[:2], v.shape[-1])
        lses = q.new_empty(queries.shape[1::-1], dtype=torch.float32)
        share = replace(step, seq_lens=earlier, causal=False)
        replace(layer, sinks=None).attend(queries, cache, outs, share, scales, lse=lses)
        out, lse = q.new_empty(*q.shape[:2], v.shape[-1]), lses.new_empty(q.shape[1::-1])
        layer.attend_to_new(q, k, v, out, step, lse)
        outs, lses = outs.unflatten(1, (ranks, -1)).transpose(0, 1), lses.unflatten(0, (ranks, -1))
        return _merged([out, *self._exchanged(outs)], [lse, *self._exchanged(lses)])[0]
