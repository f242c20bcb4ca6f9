"""Rapt's rivals in a whole model: sdpa and eager attention, on a batch padded on the right, with a dense cache.

A prompt then needs no mask. New keys go after the longest prompt, so decode needs one only if the lengths differ.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rapt.bench import timing

EAGER_QUERIES = 512  # at a time, or the scores of a long prompt would not fit

# Takes q, k, v, the scale and a mask to add. Several queries are a whole prompt, and one sees every key.
Attention = Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor]


def eager(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    grouped, parts = q.unflatten(1, (k.shape[1], -1)), []
    for first in reversed(range(0, q.shape[2], EAGER_QUERIES)):  # the largest scores leave room for the others
        block = grouped[:, :, :, first : first + EAGER_QUERIES]
        rows, end = block.shape[2:4], first + block.shape[3] + k.shape[2] - q.shape[2]
        if q.shape[2] > 1:
            mask = q.new_full((rows[1], end), -math.inf).triu_(first + 1).repeat(rows[0], 1)
        scores = (block.flatten(2, 3) @ k[:, :, :end].mT).mul_(scale)
        parts.append(((scores if mask is None else scores.add_(mask)).softmax(-1) @ v[:, :, :end]).unflatten(2, rows))
        del scores
    return torch.cat(parts[::-1], 3).flatten(1, 2)


def _sdpa(
    backend: SDPBackend, folds: bool, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None
) -> Tensor:
    with sdpa_kernel(backend):
        if folds:  # a KV head's query heads become its rows
            rows = q.reshape(*k.shape[:2], -1, q.shape[-1])
            return scaled_dot_product_attention(rows, k, v, mask, scale=scale).reshape(q.shape)
        return scaled_dot_product_attention(q, k, v, mask, is_causal=q.shape[2] > 1, scale=scale, enable_gqa=True)


class FastestSdpa:
    """Times each of sdpa's kernels on the first prompt and on the first decode, and keeps the best."""

    def __init__(self) -> None:
        self.chosen: dict[bool, Attention] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
        decodes = q.shape[2] == 1
        if decodes not in self.chosen:
            clock, times = timing.graph_clock if q.is_cuda else timing.cpu_clock, {}
            for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
                for folds in {False, decodes}:
                    kernel = functools.partial(_sdpa, backend, folds)
                    with contextlib.suppress(RuntimeError), warnings.catch_warnings():  # it does not take this case
                        warnings.simplefilter("ignore")
                        times[kernel] = clock([functools.partial(kernel, q, k, v, scale, mask)])()
            self.chosen[decodes] = min(times, key=times.__getitem__)
        return self.chosen[decodes](q, k, v, scale, mask)


class PaddedRunner:
    has_whole_layers = False

    def __init__(self, model: Any, attention: Attention, prompts: list[list[int]], new_tokens: int) -> None:
        self.model, self.attention, self.longest = model, attention, max(map(len, prompts))
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
        self.prompts = self.lengths.new_tensor([prompt + [0] * (self.longest - len(prompt)) for prompt in prompts])
        self.columns = torch.arange(-(-(self.longest + new_tokens) // 16) * 16, device=model.device)  # aligns the mask
        self.caches: dict[int, Tensor] = {}
        padding = (self.columns >= self.lengths[:, None]) & (self.columns < self.longest)
        self.mask = (~padding).to(model.dtype).log()[:, None, None] if padding.any() else None

    def _hidden(self, tokens: Tensor, positions: Tensor, stored: int) -> Any:
        self.stored = stored
        return self.model.model(input_ids=tokens, position_ids=positions, use_cache=False, rapt_runner=self)[0]

    def prefill(self) -> Any:
        hidden = self._hidden(self.prompts, self.columns[None, : self.longest], 0)
        return self.model.lm_head(hidden.take_along_dim(self.lengths[:, None, None] - 1, 1)[:, 0])

    def decode(self, tokens: Tensor, number: int) -> Any:
        return self.model.lm_head(
            self._hidden(tokens[:, None], self.lengths[:, None] + number, self.longest + number)[:, 0]
        )

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, softmax_scale: float, **unused: Any) -> Tensor:
        if layer not in self.caches:
            self.caches[layer] = k.new_zeros(2, *k.shape[:2], len(self.columns), k.shape[-1])
        (keys, values), end, mask = self.caches[layer], self.stored + k.shape[2], None
        keys[:, :, self.stored : end], values[:, :, self.stored : end] = k, v
        if self.stored:
            k, v, mask = keys[:, :, :end], values[:, :, :end], None if self.mask is None else self.mask[..., :end]
        return self.attention(q, k, v, softmax_scale, mask).transpose(1, 2)
