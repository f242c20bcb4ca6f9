"""Steps a model through a batch with its own attention and cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from rapt.generate.loop import Runner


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
