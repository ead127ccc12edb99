"""On a GPU the penalty's cost is its many small launches, so a repeated evaluation replays a CUDA graph."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from orthokit._core.cuda_graph import capture
from orthokit.operators import Geometry
from orthokit.penalties._evaluate import Evaluation, Formula, Job, evaluate
from orthokit.penalties._fourier import LARGEST_DFT_MATRIX

_STREAMS = 4
# A graph keeps its gradients allocated. Past this many weights that costs much, and launches little.
_MOST_WEIGHTS = 2**27


@dataclass
class _Recording:
    """A graph that reads weights at the addresses in ``layout``, and the result that it writes."""

    layout: object
    captured: tuple[torch.cuda.CUDAGraph, Evaluation] | None = None


# Keyed by the first weight, so that a graph's memory is freed with its model.
_recordings = WeakIdKeyDictionary()


def evaluate_quickly(
    weights: Sequence[Tensor], geometries: tuple[Geometry, ...], formula: Formula
) -> Evaluation:
    """Return value and gradients. On a GPU, the next call on these weights may overwrite both."""
    if not may_replay(weights[0]) or set(map(type, weights)) != {torch.nn.Parameter}:
        return evaluate(weights, geometries, formula, gradient=True)
    layout = [(weight.data_ptr(), weight.dtype, weight.stride()) for weight in weights]
    known = _recordings.setdefault(weights[0], {})
    recording = known.get((geometries, formula))
    if recording is None or recording.layout != layout:
        # Capture only once the weights are seen to stay where they are.
        known[geometries, formula] = _Recording(layout)
    elif recording.captured or _can_capture(weights):
        recording.captured = recording.captured or _capture(weights, geometries, formula)
        graph, result = recording.captured
        graph.replay()
        return result
    return evaluate(weights, geometries, formula, gradient=True)


def may_replay(weight: Tensor) -> bool:
    """Return whether an evaluation that starts with this weight may come from a graph, which then owns it."""
    return weight.is_cuda and not torch.cuda.is_current_stream_capturing()


def _can_capture(weights: Sequence[Tensor]) -> bool:
    return (
        len(weights) > 1
        and sum(weight.numel() for weight in weights) <= _MOST_WEIGHTS
        and all(weight.device == weights[0].device for weight in weights)
        # A larger kernel needs an FFT plan, whose memory torch's cache may free.
        and all(weight.shape[2:].numel() <= LARGEST_DFT_MATRIX for weight in weights)
    )


def _capture(
    weights: Sequence[Tensor], geometries: tuple[Geometry, ...], formula: Formula
) -> tuple[torch.cuda.CUDAGraph, Evaluation]:
    with torch.cuda.device(weights[0].device):
        run = functools.partial(_overlap, streams=[torch.cuda.Stream() for _ in range(_STREAMS)])
        function = functools.partial(evaluate, weights, geometries, formula, gradient=True, run=run)
        function()  # Libraries set themselves up on first use, which cannot be captured.
        return capture(function, torch.cuda.Stream())


def _overlap(jobs: list[Job], streams: list[torch.cuda.Stream]) -> list[Evaluation]:
    """Run the jobs side by side: no single shape fills the GPU."""
    main = torch.cuda.current_stream()
    for stream in streams:
        stream.wait_stream(main)
    results = []
    for index, job in enumerate(jobs):
        with torch.cuda.stream(streams[index % len(streams)]):
            results.append(job())
    for stream in streams:
        main.wait_stream(stream)
    return results
