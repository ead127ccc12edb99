import contextlib
from unittest import mock

import pytest
import torch

from orthokit._core.cuda_graph import GraphedFunction, capture

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_capture_neither_borrows_nor_lends_a_cublas_workspace(monkeypatch):
    cache = {"stream": "ordinary memory"}
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", cache.clear, raising=False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock())
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    _, used = capture(lambda: cache.setdefault("stream", "the graph's pool"), None)
    assert used == "the graph's pool"
    assert not cache


@needs_gpu
@pytest.mark.parametrize("synchronises", [False, True])
def test_a_function_is_replayed_unless_it_synchronises(synchronises):
    graphed = GraphedFunction(
        lambda x: x * (x.sum().item() if synchronises else x.sum()), torch.device("cuda")
    )
    assert [graphed(torch.full((1,), float(n), device="cuda")).item() for n in range(6)] == [
        0,
        1,
        4,
        9,
        16,
        25,
    ]
    assert (graphed.graph is None) == synchronises
