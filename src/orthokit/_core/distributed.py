"""The processes that ``torchrun`` started for one run. Without it, there is only this one."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn

from orthokit._core.errors import InputError
from orthokit._core.torchrun import launched_ranks

Value = TypeVar("Value")


class World(NamedTuple):
    """This process's place among them. Rank 0 alone writes and prints."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_primary(self) -> bool:
        """Whether this process is the first."""
        return self.rank == 0

    def shard(self, items: Tensor, dim: int = 0) -> Tensor:
        """Return this process's part of the items."""
        return items.tensor_split(self.world_size, dim)[self.rank]

    def all_gather(self, value: Value) -> list[Value]:
        """Return every process's value, in order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        """Return rank 0's value."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every process rank 0's batch-norm statistics, which are the ones that get saved."""
        for buffer in model.buffers() if self.world_size > 1 else ():
            distributed.broadcast(buffer, 0)


def choose_device(name: str) -> torch.device:
    """Return the device of this name, or for ``auto`` the fastest."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = [*(["cuda"] if gpus else []), *gpus, "cpu"]
    if name != "auto" and name not in usable:
        raise InputError(f"--device {name} is not available here. Use auto, {', '.join(usable)}.")
    return torch.device(usable[0] if name == "auto" else name)


@contextmanager
def process_group(device_name: str) -> Iterator[World]:
    """Meet the other processes, if there are any. On GPUs, each takes its own."""
    device = choose_device(device_name)
    if launched_ranks()[1] == 1:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield World(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    # A group cannot reliably be made twice in one launch, so it is left for the next run to use.
    if not distributed.is_initialized():
        # Imported later, this would keep the group alive past its destruction, and abort the exit.
        import torch._dynamo as _  # noqa: F401

        distributed.init_process_group(
            "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
        )
        atexit.register(_leave)
    yield World(device, distributed.get_rank(), distributed.get_world_size())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
