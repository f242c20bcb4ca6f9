"""What all layers of a forward pass share. A step's metadata will not do for that: a capture may use it again."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from vllm.forward_context import get_forward_context

T = TypeVar("T")


def once(key: Hashable, make: Callable[[], T]) -> T:
    """It lasts for one forward pass, so a graph captures its making."""
    known: dict[Hashable, T] = vars(get_forward_context()).setdefault("rapt_shared", {})
    if key not in known:
        known[key] = make()
    return known[key]
