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
    """A graph that reads weights at the addresses in ``layout`` and writes to ``result``."""

    layout: object
    graph: torch.cuda.CUDAGraph | None = None
    result: Evaluation | None = None


# Keyed by the first weight, so that a graph's memory is freed with its model.
_recordings = WeakIdKeyDictionary()


def evaluate_quickly(
    weights: Sequence[Tensor], geometries: Sequence[Geometry], formula: Formula
) -> Evaluation:
    """Return value and gradients. The gradients may be overwritten by the next call on these weights."""
    if not _can_record(weights):
        return evaluate(weights, geometries, formula, gradient=True)
    layout = [(weight.data_ptr(), weight.dtype, weight.stride()) for weight in weights]
    known = _recordings.setdefault(weights[0], {})
    key = (tuple(geometries), formula)
    recording = known.get(key)
    if recording is None or recording.layout != layout:
        # Record only once the weights are seen to stay where they are.
        known[key] = _Recording(layout)
        return evaluate(weights, geometries, formula, gradient=True)
    with torch.cuda.device(weights[0].device):
        if recording.graph is None or recording.result is None:
            recording.graph, recording.result = _record(weights, geometries, formula)
        recording.graph.replay()
    return Evaluation(recording.result.total.clone(), recording.result.gradients)


def _record(
    weights: Sequence[Tensor], geometries: Sequence[Geometry], formula: Formula
) -> tuple[torch.cuda.CUDAGraph, Evaluation]:
    run = functools.partial(_overlap, streams=[torch.cuda.Stream() for _ in range(_STREAMS)])
    function = functools.partial(evaluate, weights, geometries, formula, gradient=True, run=run)
    function()  # Libraries set themselves up on first use, which cannot be captured.
    return capture(function, torch.cuda.Stream())


def _can_record(weights: Sequence[Tensor]) -> bool:
    first = weights[0]
    return (
        first.is_cuda
        and len(weights) > 1
        and sum(weight.numel() for weight in weights) <= _MOST_WEIGHTS
        and all(type(weight) is torch.nn.Parameter and weight.device == first.device for weight in weights)
        # A larger kernel needs an FFT plan, whose memory torch's cache may free.
        and all(weight.shape[2:].numel() <= LARGEST_DFT_MATRIX for weight in weights)
        and not torch.cuda.is_current_stream_capturing()
    )


def _overlap(jobs: list[Job], streams: list[torch.cuda.Stream]) -> list[Tensor]:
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
