"""Whether a device's provider can take more of a layer. A vendor's has the attention alone."""

import functools
from typing import Any

import torch

import rapt


@functools.cache
def _provider_of(*arguments: Any, **options: Any) -> str | None:
    plan = rapt.supports(*arguments, **options).plan
    return plan.provider if plan else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def takes_more(
    device: torch.device, dtype: torch.dtype, head_size: int, operator: str, more: tuple[str, ...], **options: Any
) -> bool:
    """Whether the provider that runs the `operator` has `more` features too. `options` are those of `supports`."""
    plain, whole = (_provider_of(device, dtype, head_size, features=(operator, *x), **options) for x in ((), more))
    return plain is not None and plain == whole
