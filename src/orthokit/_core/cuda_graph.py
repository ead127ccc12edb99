"""Replaying work from a CUDA graph, so that a GPU never waits for Python."""

import functools
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from orthokit._core.isolation import global_state_lock

Result = TypeVar("Result")

_WARM_UP_CALLS = 3


def capture(function: Callable[[], Result], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Return the graph of a function that has run before, and the result that each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    # torch caches a cuBLAS workspace for each stream, which torch.compile, Lightning or the end of another
    # graph may free. With the cache empty, the workspaces come from this graph's own pool; emptying it again
    # keeps them from other code. torch's own graphs do the same, and there is no public call for it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        # Other threads, such as a loader's, may go on using the GPU meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, function()
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class GraphedFunction:
    """A function of tensors of fixed shapes, captured after a few ordinary calls.

    A function that synchronises with the GPU, as some models do, cannot be captured, and stays eager.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._calls, self._synchronises = 0, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the function's result, which the next call may overwrite."""
        self._calls += 1
        if self._synchronises:
            return self._function(*inputs)
        if self._calls <= _WARM_UP_CALLS:
            return self._warm_up(inputs)
        if self.graph is None:
            self._inputs = [tensor.clone() for tensor in inputs]
            self.graph, self._result = capture(lambda: self._function(*self._inputs), _stream(self._device))
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor)
        self.graph.replay()
        return self._result

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """Libraries set themselves up on first use, on the stream where they will be captured."""
        main, side = torch.cuda.current_stream(self._device), _stream(self._device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = self._watched(inputs) if self._calls == _WARM_UP_CALLS else self._function(*inputs)
        main.wait_stream(side)
        return result

    def _watched(self, inputs: tuple[Tensor, ...]) -> Tensor:
        with global_state_lock(), warnings.catch_warnings(record=True, action="always") as caught:
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._synchronises = any("called a synchronizing" in str(warning.message) for warning in caught or ())
        return result


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all runs, since memory is cached for each stream apart."""
    return torch.cuda.Stream(device)
