"""The processes that ``torchrun`` started for one run. Without it, the team is this process alone."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn

from orthokit._core.errors import InputError

Value = TypeVar("Value")


class Team(NamedTuple):
    """This process's place among them. The first leads: it alone writes and prints."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this process is the first."""
        return self.rank == 0

    def share(self, items: Tensor, dim: int = 0) -> Tensor:
        """Return this process's part of the items."""
        return items.tensor_split(self.size, dim)[self.rank]

    def gather(self, value: Value) -> list[Value]:
        """Return every process's value, in order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def agree(self, value: Value) -> Value:
        """Return the leader's value."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def match_buffers(self, model: nn.Module) -> None:
        """Give every process the leader's batch-norm statistics, which are the ones that get saved."""
        for buffer in model.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


def choose_device(name: str) -> torch.device:
    """Return the device of this name, or for ``auto`` the fastest."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = [*(["cuda"] if gpus else []), *gpus, "cpu"]
    if name != "auto" and name not in usable:
        raise InputError(f"--device {name} is not available here. Use auto, {', '.join(usable)}.")
    return torch.device(usable[0] if name == "auto" else name)


def launched_processes() -> int:
    """Return how many processes ``torchrun`` started, or 1."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


@contextmanager
def joined(device_name: str) -> Iterator[Team]:
    """Meet the other processes, if there are any. On GPUs, each takes its own."""
    device = choose_device(device_name)
    if launched_processes() == 1:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield Team(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    # A group cannot reliably be made twice in one launch, so it is left for the next run to use.
    if not distributed.is_initialized():
        # Imported later, this would keep the group alive past its destruction, and abort the exit.
        import torch._dynamo as _  # noqa: F401

        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    yield Team(device, distributed.get_rank(), distributed.get_world_size())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
