"""Steps a model through a batch with Rapt's attention and paged cache."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

import rapt
from rapt.generate.graphs import Replayed
from rapt.generate.layers import route_layers
from rapt.integrations.transformers.features import takes_more

IMPLEMENTATION = "rapt_paged"  # hands each attention layer to the `rapt_runner` of the model's call
_USUAL_HEAD = 128
_LAYER_FEATURES = ("rotary", "qk_norm", "rotary_positions", "out_gate")


@dataclass(frozen=True)
class Step:
    """One packed row of tokens."""

    phase: str
    tokens: Tensor
    positions: Tensor
    offsets: Tensor  # of each request's tokens
    stored: Tensor  # keys that each request has before the step
    longest: int

    @functools.cached_property
    def rows(self) -> Tensor:
        """Of Transformers' rotary tables, which have one for each token."""
        return torch.arange(len(self.tokens), device=self.tokens.device)


class PagedRunner:
    """One call of Rapt for each layer appends and attends. A prefill step has at most `chunk` tokens."""

    def __init__(
        self,
        model: Any,
        new_tokens: int,
        page_size: int,
        provider: str | None,
        chunk: int | None = None,
        format: str = "auto",
    ) -> None:
        self.model, self.new_tokens, self.page_size, self.provider = model, new_tokens, page_size, provider
        self.chunk, self.format = chunk, format
        self.plans: dict[str, dict[rapt.Plan, None]] = {"prefill": {}, "decode": {}}  # as ordered sets
        self.explained: set[tuple[str, int]] = set()
        self.norms: dict[object, list[Tensor]] = {}
        self.has_whole_layers = takes_more(
            model.device, model.dtype, _USUAL_HEAD, "append", _LAYER_FEATURES, page_size=page_size, provider=provider
        )
        route_layers(model)

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.model.device)

    def begin(self, lengths: list[int]) -> None:
        """Gives each request its pages and its slot."""
        self.model.set_attn_implementation(IMPLEMENTATION)
        counts = [-(-(length + self.new_tokens) // self.page_size) for length in lengths]
        self.pages, free = sum(counts), itertools.count()
        self.table = self._tensor([[next(free) if i < count else -1 for i in range(max(counts))] for count in counts])
        self.caches: dict[int, dict[str, Tensor]] = {}
        self.states: dict[object, Tensor] = {}
        self.slots = self._tensor(list(range(len(lengths))))

    def prefill_steps(self, prompts: list[list[int]]) -> Iterator[Step]:
        bounds = [0, *itertools.accumulate(map(len, prompts))]
        tokens = self._tensor([token for prompt in prompts for token in prompt])
        positions = self._tensor([i for prompt in prompts for i in range(len(prompt))])
        size = self.chunk or len(tokens)
        for first in range(0, len(tokens), size):
            offsets = [min(max(bound - first, 0), size) for bound in bounds]
            stored = [min(max(first - begin, 0), end - begin) for begin, end in itertools.pairwise(bounds)]
            yield Step(
                "prefill", tokens[first : first + size], positions[first : first + size], self._tensor(offsets),
                self._tensor(stored), max(end - begin for begin, end in itertools.pairwise(offsets)),
            )  # fmt: skip

    def decode_step(self, tokens: Tensor, stored: list[int]) -> Step:
        lengths = self._tensor(stored)
        return Step("decode", tokens, lengths, self._tensor(list(range(len(stored) + 1))), lengths, 1)

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        lengths = [len(prompt) for prompt in prompts]
        self.begin(lengths)
        logits = None
        for step in self.prefill_steps(prompts):
            latest = self.run(step)
            logits = latest if logits is None else latest.where(step.offsets.diff()[:, None] > 0, logits)
        self.next = self.decode_step(torch.zeros_like(self.slots), lengths)
        self.replayed = Replayed(self._decode, self._is_capturable)
        return logits  # type: ignore[return-value]  # there is always a step

    def _is_capturable(self) -> bool:
        return self.model.device.type == "cuda" and all(plan.capturable for plan in self.plans["decode"])

    def _decode(self) -> Tensor:
        logits = self.run(self.next)
        self.next.stored.add_(1)
        return logits

    def decode(self, tokens: Tensor) -> Tensor:
        self.next.tokens.copy_(tokens)
        return self.replayed()

    def run(self, step: Step) -> Tensor:
        """The logits after each request's last token of the step."""
        self.step, self.layers_run = step, 0
        output = self.model(
            input_ids=step.tokens[None], position_ids=step.positions[None], use_cache=False, rapt_runner=self,
            logits_to_keep=0 if step.phase == "decode" else step.offsets[1:] - 1,
        )  # fmt: skip
        if self.layers_run != self.model.config.num_hidden_layers:
            raise NotImplementedError(
                f"{type(self.model).__name__} has layers that bypass Transformers' attention interface"
            )
        logits: Tensor = output.logits[0]
        return logits

    def attend(self, layer: int, *qkv: Tensor, **options: Any) -> Tensor:
        """Takes [1, heads, tokens, D] and gives [1, tokens, H, D]."""
        q, k, v = (x[0].transpose(0, 1) for x in qkv)
        return self.attend_packed(layer, q, k, v, **options)[None]

    def attend_packed(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any) -> Tensor:
        if layer not in self.caches:
            self.caches[layer] = rapt.allocate_cache(
                self.pages, self.page_size, k.shape[1], k.shape[2], self.format, value_size=v.shape[2], like=k
            )
        step = self.step
        options.update(
            self.caches[layer], k=k, v=v, window_size=(window - 1, 0) if window else (-1, -1),
            cache_seqlens=step.stored, block_table=self.table, causal=True, cu_seqlens_q=step.offsets,
            cu_seqlens_k_new=step.offsets, max_seqlen_q=step.longest, provider=self.provider,
        )  # fmt: skip
        return self._call(layer, rapt.flash_attn_with_kvcache, q, **options)

    def token_bytes(self) -> int:
        """Of the cache, over all layers."""
        return sum(x[0, 0].nbytes for cache in self.caches.values() for x in cache.values())

    def state_of(self, key: object, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A pool that starts as zeros. Request b keeps its state in slot b."""
        if key not in self.states:
            self.states[key] = like.new_zeros(len(self.slots), *shape, dtype=dtype)
        return self.states[key]

    def recur(self, layer: int, function: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Tensor:
        """Calls a recurrent operator on its packed q, k, v and gates."""
        _, k, v, *_ = inputs
        arguments = (*inputs, self.state_of(layer, v, (v.shape[1], k.shape[2], v.shape[2]), torch.float32))
        options.update(cu_seqlens=self.step.offsets, provider=self.provider)
        return self._call(layer, function, *arguments, self.slots, self.slots, **options)

    def _call(self, layer: int, function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        if (self.step.phase, layer) not in self.explained:
            self.explained.add((self.step.phase, layer))
            self.plans[self.step.phase][rapt.explain(function, *arguments, **options)] = None
        self.layers_run += 1
        return function(*arguments, **options)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError(f"{type(module).__name__} is not causal here, so Rapt cannot generate with it")
    out = keywords["rapt_runner"].attend(
        module.layer_idx, query, key, value, softmax_scale=keywords.get("scaling"),
        softcap=keywords.get("softcap") or 0.0, window=keywords.get("sliding_window"),
    )  # fmt: skip
    return out, None


AttentionInterface.register(IMPLEMENTATION, _attention)
