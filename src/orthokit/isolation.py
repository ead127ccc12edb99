"""Contexts that let us run a user's model and leave no trace on it or on the process."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Suspend the caller's autocast. The meta device has none to suspend."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and ``device``, and put their states back afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def observable() -> Iterator[None]:
    """Suspend inference mode and compilation, under which autograd and new hooks would see nothing."""
    # Nothing is compiled unless dynamo is loaded, and loading it takes a second.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager, torch.inference_mode(False):
        yield


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch the model's mode, and give each submodule its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def hooked(modules: Iterable[nn.Module], hook: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Run ``hook(module, inputs, output)`` after each of the modules, inside this context only."""
    with ExitStack() as handles:
        for module in modules:
            handles.enter_context(module.register_forward_hook(hook))
        yield


def hold_statistics(model: nn.Module) -> None:
    """Put the model's batch norms in evaluation mode, so that they use and keep their stored statistics."""
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.eval()


def snapshot(tensors: Iterable[Tensor]) -> Callable[[], None]:
    """Copy the tensors, and return a function that writes the copies back into them."""
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]

    @torch.no_grad()
    def restore() -> None:
        for tensor, copy in saved:
            tensor.copy_(copy)

    return restore
