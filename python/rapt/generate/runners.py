"""Two ways to step a model through a batch: with Rapt's attention and paged cache, and with its own."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache

import rapt
from rapt.generate import minimax

_IMPLEMENTATION = "rapt_paged"


class Runner(Protocol):
    """Both steps return the next token's logits, [B, vocabulary]."""

    def prefill(self, prompts: list[list[int]]) -> Tensor: ...

    def decode(self, tokens: Tensor) -> Tensor: ...


class PagedRunner:
    """Every step is one packed row of tokens, and one call of Rapt for each layer appends and attends."""

    def __init__(self, model: Any, new_tokens: int, page_size: int, provider: str | None) -> None:
        self.model, self.new_tokens, self.page_size, self.provider = model, new_tokens, page_size, provider
        self.plans: dict[str, dict[rapt.Plan, None]] = {"prefill": {}, "decode": {}}  # as ordered sets
        self.explained: set[tuple[str, int]] = set()
        minimax.route_lightning_layers(model)

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        self.model.set_attn_implementation(_IMPLEMENTATION)
        lengths = [len(prompt) for prompt in prompts]
        counts = [-(-(length + self.new_tokens) // self.page_size) for length in lengths]
        self.pages, free = sum(counts), itertools.count()
        self.table = self._tensor([[next(free) if i < count else -1 for i in range(max(counts))] for count in counts])
        self.caches: dict[int, tuple[Tensor, Tensor]] = {}
        self.states: dict[int, Tensor] = {}
        self.phase, self.slots = "prefill", self._tensor(list(range(len(prompts))))
        self.stored = self._tensor([0] * len(prompts))
        self.offsets, self.longest = self._tensor([0, *itertools.accumulate(lengths)]), max(lengths)
        positions = self._tensor([i for length in lengths for i in range(length)])
        logits = self._step(self._tensor([token for prompt in prompts for token in prompt]), positions)
        self.phase, self.offsets, self.longest = "decode", self._tensor(list(range(len(prompts) + 1))), 1
        return logits

    def decode(self, tokens: Tensor) -> Tensor:
        return self._step(tokens, self.stored)

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.model.device)

    def _step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        self.layers_run = 0
        output = self.model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=self.offsets[1:] - 1,
            rapt_runner=self,
        )  # fmt: skip
        if self.layers_run != self.model.config.num_hidden_layers:
            raise NotImplementedError(
                f"{type(self.model).__name__} has layers that bypass Transformers' attention interface"
            )
        self.stored = self.stored + self.offsets.diff()
        logits: Tensor = output.logits[0]
        return logits

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """q, k and v are [tokens, heads, D]."""
        if layer not in self.caches:
            self.caches[layer] = (
                k.new_empty(self.pages, self.page_size, *k.shape[1:]),
                v.new_empty(self.pages, self.page_size, *v.shape[1:]),
            )
        arguments = (q, *self.caches[layer], k, v)
        options.update(
            cache_seqlens=self.stored, block_table=self.table, causal=True, cu_seqlens_q=self.offsets,
            cu_seqlens_k_new=self.offsets, max_seqlen_q=self.longest, provider=self.provider,
        )  # fmt: skip
        return self._call(layer, rapt.flash_attn_with_kvcache, *arguments, **options)

    def recur(self, layer: int, q: Tensor, k: Tensor, v: Tensor, slope: Tensor) -> Tensor:
        """Lightning attention. Request b keeps its state in slot b."""
        sources = self.slots if layer in self.states else torch.full_like(self.slots, -1)
        if layer not in self.states:
            self.states[layer] = slope.new_empty(len(self.slots), *k.shape[1:], v.shape[-1])
        arguments = (q, k, v, slope, self.states[layer], sources, self.slots)
        return self._call(layer, rapt.lightning_attn, *arguments, cu_seqlens=self.offsets, provider=self.provider)

    def _call(self, layer: int, function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        if (self.phase, layer) not in self.explained:
            self.explained.add((self.phase, layer))
            self.plans[self.phase][rapt.explain(function, *arguments, **options)] = None
        self.layers_run += 1
        return function(*arguments, **options)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError(f"{type(module).__name__} is not causal here, so Rapt cannot generate with it")
    window = keywords.get("sliding_window")
    out = keywords["rapt_runner"].attend(
        module.layer_idx,
        *(x[0].transpose(0, 1) for x in (query, key, value)),
        softmax_scale=keywords.get("scaling"),
        softcap=keywords.get("softcap") or 0.0,
        window_size=(window - 1, 0) if window else (-1, -1),
    )
    return out[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)


class EagerRunner:
    """Stock attention and cache, on a batch padded on the left."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        self.model.set_attn_implementation("eager")
        longest = max(map(len, prompts))
        padded = torch.tensor([[-1] * (longest - len(p)) + p for p in prompts], device=self.model.device)
        self.mask = (padded >= 0).long()
        # Transformers renamed the argument within version 5.
        self.cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        self.cache: dict[str, Cache] = {}
        return self._step(padded.clamp_min(0))

    def decode(self, tokens: Tensor) -> Tensor:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        return self._step(tokens[:, None])

    def _step(self, tokens: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp_min(0)[:, -tokens.shape[1] :]
        output = self.model(
            input_ids=tokens,
            attention_mask=self.mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **self.cache,
        )
        self.cache = {self.cache_name: next(x for x in output.values() if isinstance(x, Cache))}
        logits: Tensor = output.logits[:, -1]
        return logits


class OneByOne:
    """Stock attention with each request on its own."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        self.runners = [EagerRunner(self.model) for _ in prompts]
        return torch.cat([runner.prefill([prompt]) for runner, prompt in zip(self.runners, prompts, strict=True)])

    def decode(self, tokens: Tensor) -> Tensor:
        return torch.cat([runner.decode(token[None]) for runner, token in zip(self.runners, tokens, strict=True)])


def stock_runner(model: Any) -> Runner:
    """Stock MiniMax decodes a padded batch wrongly when its first layer is a lightning layer."""
    return OneByOne(model) if model.config.model_type == "minimax" else EagerRunner(model)
