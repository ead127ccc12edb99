import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit._core.hardware import float64_device, has_fast_bfloat16, is_out_of_memory
from orthokit._core.isolation import observable, reseed, seeded

CPU = torch.device("cpu")


def overlapping(work):
    """Run ``work(seed, pause)`` in two threads. Unless it waits its turn, the first to start ends first."""
    started = threading.Event()

    def pause(seconds):
        started.set()
        time.sleep(seconds)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(work, 1, lambda: pause(0.02))
        assert started.wait(60)
        second = pool.submit(work, 2, lambda: pause(0.05))
        return [first.result(), second.result()]


def test_threads_do_not_mix_their_seeds():
    def draw(seed, pause):
        with seeded(seed, CPU):
            pause()
            first = torch.rand(3)
            reseed(10 * seed, CPU)
            pause()
            return first, torch.rand(3)

    state = torch.get_rng_state()
    expected = [
        [torch.rand(3, generator=torch.Generator().manual_seed(k * n)) for k in (1, 10)] for n in (1, 2)
    ]
    assert_close(overlapping(draw), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_threads_leave_compilation_on():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)

    def watch(_, pause):
        with observable():
            pause()

    overlapping(watch)
    compiled(torch.ones(1))
    assert len(graphs) == 1


def test_two_threads_initialise_as_one_would(digits):
    def initialise(seed, pause):
        model = models.pop()
        model.register_forward_hook(lambda *_: pause())
        return ok.init.from_data_(model, digits, samples=100, seed=seed).state_dict()

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))

    models = [build() for _ in range(4)]
    # In a new thread too. OpenMP's count belongs to a thread, and other tests' Numba changes this one's.
    with ThreadPoolExecutor(1) as pool:
        expected = [pool.submit(initialise, seed, lambda: None).result() for seed in (1, 2)]
    assert_close(overlapping(initialise), expected, rtol=0, atol=0)


def test_float64_work_leaves_only_apples_gpu():
    assert [float64_device(torch.device(name)).type for name in ("mps", "cuda", "cpu")] == [
        "cpu",
        "cuda",
        "cpu",
    ]


@pytest.mark.parametrize(("limit", "fast"), [("ALL", True), ("AVX512_CORE_BF16", True), ("avx2", False)])
def test_bfloat16_is_not_called_fast_where_onednn_is_held_back(monkeypatch, limit, fast):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert has_fast_bfloat16.__wrapped__(CPU) == fast


def test_a_failed_allocation_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as allocation:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as mismatch:
        torch.ones(2) @ torch.ones(3)
    assert is_out_of_memory(allocation.value)
    assert not is_out_of_memory(mismatch.value)
