"""vLLM's indexer operator, in which Rapt chooses the keys. The projections stay vLLM's."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

from rapt.integrations.vllm import indexer


def _choose(
    name: str, q: Tensor, k: Tensor | None, weights: Tensor, out: Tensor, ratio: int = 1, reader: str = ""
) -> None:
    """`name` is the cache's, and k is None if it is stored. `reader` names the layer that reads the result, if vLLM
    lets it do without."""
    context = get_forward_context()
    steps = context.attn_metadata
    if not isinstance(steps, dict):  # vLLM is measuring its memory
        return
    cache, step = context.no_compile_layers[name].kv_cache, steps[name]
    if k is not None:
        indexer.store(k, cache, step)
    if not reader or steps[reader].num_decodes:
        indexer.choose(q, weights, cache, step, out, ratio)
    for run, _ in getattr(steps.get(reader), "parts", ()):
        if not run.is_dense:
            indexer.choose(q[run.rows], weights[run.rows], cache, run.of(step), out[run.rows])


# So that torch.compile does not capture one step's metadata.
choose = torch.library.custom_op("rapt::vllm_indexer", _choose, mutates_args=["out"])


class Indexer(SparseAttnIndexer):
    """It is built before its layer has a backend, and stays vLLM's own unless that is Rapt's."""

    def forward(self, *given: Any, **keywords: Any) -> Any:
        if not hasattr(self.k_cache, "is_rapts"):
            return super().forward(*given, **keywords)
        _, q, k, weights = given
        choose(self.k_cache.prefix, q, k, weights, self.topk_indices_buffer, self.compress_ratio)
        return self.topk_indices_buffer


def register() -> None:
    CustomOp.register_oot(Indexer, name=SparseAttnIndexer.__name__)
    Indexer.name = SparseAttnIndexer.name  # by which --compilation-config enables it
