"""A step of a model as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def capture(step: Callable[[], Tensor], pool: Any = None) -> Callable[[], Tensor]:
    """Does not run the step. Each replay overwrites the result of the one before."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # an older graph that was freed during the capture would spoil it
    try:
        with torch.cuda.graph(graph, pool):
            result = step()
    finally:
        if collects:
            gc.enable()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Replayed:
    """Runs a step whose inputs stay in place: once as it is, and then as a graph, unless it waited for the GPU.

    Some models do wait, to route tokens to experts or to rescale their rotary tables.
    """

    def __init__(self, step: Callable[[], Tensor], is_capturable: Callable[[], bool]) -> None:
        self.step, self.is_capturable = step, is_capturable
        self.is_tried = self.is_graph = False

    def _try(self) -> tuple[Tensor, bool]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.step()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return result, any("called a synchronizing" in str(warning.message) for warning in caught)

    def __call__(self) -> Tensor:
        if self.is_tried or not self.is_capturable():
            return self.step()
        result, has_waited = self._try()
        self.is_tried, self.is_graph = True, not has_waited and self.is_capturable()  # the step has shown its kernels
        if self.is_graph:
            self.step = capture(self.step)
        return result
