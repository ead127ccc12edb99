"""Replaying a training step from a CUDA graph, so that a GPU never waits for Python."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP_CALLS = 3


class Replayed:
    """A function of tensors of fixed shapes, recorded after a few ordinary calls.

    A function that waits for the GPU, as some models do, cannot be recorded, and goes on being called.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._calls, self._waits = 0, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the function's result, which the next call may overwrite."""
        self._calls += 1
        if self._waits:
            return self._function(*inputs)
        if self._calls <= _WARM_UP_CALLS:
            return self._warm_up(inputs)
        if self.graph is None:
            self._inputs, self.graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                self.graph, stream=_stream(self._device), capture_error_mode="thread_local"
            ):
                self._result = self._function(*self._inputs)
        for place, tensor in zip(self._inputs, inputs, strict=True):
            place.copy_(tensor)
        self.graph.replay()
        return self._result

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """Libraries set themselves up on first use, on the stream where they will be recorded."""
        main, side = torch.cuda.current_stream(self._device), _stream(self._device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = self._watched(inputs) if self._calls == _WARM_UP_CALLS else self._function(*inputs)
        main.wait_stream(side)
        return result

    def _watched(self, inputs: tuple[Tensor, ...]) -> Tensor:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._waits = any("called a synchronizing" in str(warning.message) for warning in caught or ())
        return result


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all runs, since memory is cached for each stream apart."""
    return torch.cuda.Stream(device)
