"""The constraint under DistributedDataParallel, torch.compile and CUDA graphs gives what it does alone."""

import os
import sys

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

from orthokit import OrthogonalConstraint
from orthokit._core.cuda_graph import GraphedFunction
from orthokit.init import orthogonal_


def trained(rows=slice(None), device="cpu", wrap=lambda model: model, compile_step=None, record=None):
    layers = nn.Conv2d(2, 8, 3, 2), nn.Tanh(), nn.Conv2d(8, 8, 2), nn.Flatten(), nn.Linear(32, 3)
    plain = orthogonal_(nn.Sequential(*layers)).to(device, torch.float64)
    model = wrap(plain)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    OrthogonalConstraint(model).attach(optimizer)
    update = compile_step(lambda: optimizer.step()) if compile_step else optimizer.step

    def step(inputs):
        optimizer.zero_grad()
        loss = (model(inputs) - 1).square().mean()
        loss.backward()
        update()
        return loss.detach()

    step = record(step, torch.device(device)) if record else step
    for inputs in torch.randn(6, 8, 2, 7, 7, generator=torch.Generator(), dtype=torch.float64):
        step(inputs[rows].to(device))
    return plain.cpu().state_dict()


def test_two_processes_stay_equal_and_match_one(two_ranks):
    first, second = two_ranks(__file__)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, trained())


def test_a_compiled_optimiser_step_matches():
    assert_close(trained(compile_step=torch.compile(backend="eager")), trained())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_matches():
    recorded = []
    result = trained(
        device="cuda", record=lambda *parts: recorded.append(GraphedFunction(*parts)) or recorded[0]
    )
    assert recorded[0].graph is not None
    assert_close(result, trained())


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(trained(slice(rank, None, 2), wrap=nn.parallel.DistributedDataParallel), f"{folder}/{rank}.pt")
    distributed.barrier()
    os._exit(0)  # Gloo's threads sometimes abort the interpreter's own shutdown.
