"""Two real processes, which run this file, reach the weights that one reaches on the whole batch."""

import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import orthokit as ok

CASES = [
    ("ddp", "loss"),
    *((how, form) for how in ("ddp", "ddp_unused", "fsdp") for form in ("add", "attach")),
]


class Network(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.first, self.second, self.skips = nn.Conv1d(2, 5, 3), nn.Conv1d(5, 5, 3, stride=2), skips

    def forward(self, inputs):
        return self.first(inputs) * 2 if self.skips else self.second(self.first(inputs).tanh()) * 2


def trained(how, form, rank=None):
    torch.manual_seed(0)
    model = network = Network(skips=how == "ddp_unused")
    inputs = torch.randn(8, 2, 9)
    if rank is not None:
        inputs = inputs.chunk(2)[rank]
        if how == "fsdp":
            for module in (network.second, network):
                fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        else:
            model = DistributedDataParallel(network, find_unused_parameters=network.skips)
    penalty = ok.OrthogonalityPenalty(model, 0.2, layers="all")
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    if form == "attach":
        penalty.attach(optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        (model(inputs).square().mean() + (penalty() if form == "loss" else 0)).backward()
        if form == "add":
            penalty.add_gradients_()
        optimizer.step()
    return [
        getattr(parameter, "full_tensor", parameter.clone)().detach() for parameter in network.parameters()
    ]


def test_two_processes_match_one(two_ranks):
    expected = {(how, form): trained(how, "loss") for how, form in CASES}
    torch.testing.assert_close(two_ranks(__file__), [expected, expected])


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save({case: trained(*case, rank) for case in CASES}, f"{folder}/{rank}.pt")
    distributed.barrier()
    os._exit(0)  # Gloo's threads sometimes abort the interpreter's own shutdown.
