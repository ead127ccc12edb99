"""Contexts that let us run a user's model and leave no trace on it or on the process."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError

BatchNorm = nn.modules.batchnorm._BatchNorm

_lock = threading.RLock()


def global_state_lock() -> AbstractContextManager[Any]:
    """Return the lock to hold while a setting of the whole process, such as the random state, is changed.

    Threads that overlapped would draw each other's numbers, and restore each other's settings.
    """
    return _lock


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":  # The thread that holds the lock may not exist in a loader's forked worker.
    os.register_at_fork(after_in_child=_renew_lock)


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Suspend the caller's autocast. The meta device has none to suspend."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute with no autocast, and keep float32 from being rounded to TF32 or bfloat16 in products."""
    backends: Any = torch.backends
    with global_state_lock(), no_autocast(device), ExitStack() as undo:
        # Writing a setting that needs no change would stop it from following its parent.
        kinds = [backends.cuda.matmul, backends.cudnn.conv] if device.type == "cuda" else []
        for kind in [*kinds, backends.mkldnn.matmul, backends.mkldnn.conv]:
            if kind.fp32_precision in ("tf32", "bf16"):
                undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
                kind.fp32_precision = "ieee"
        yield


def without_tf32(device: torch.device) -> AbstractContextManager[Any]:
    """Return :func:`full_precision` for a GPU, which rounds by default. A CPU's threads need not queue."""
    return full_precision(device) if device.type == "cuda" else nullcontext()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and ``device``, and put their states back afterwards.

    One thread is inside at a time, so do not wait in there for another that may enter.
    """
    devices, kind = ([device], device.type) if device.type in ("cuda", "mps") else ([], "cuda")
    with global_state_lock(), torch.random.fork_rng(devices, device_type=kind):
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device) -> None:
    """Seed the same generators again, inside :func:`seeded`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[
            torch.cuda.current_device() if device.index is None else device.index
        ].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def observable() -> Iterator[None]:
    """Suspend inference mode and compilation, under which autograd and new hooks would see nothing."""
    with (
        global_state_lock(),
        # Nothing is compiled unless dynamo is loaded, and loading it takes a second.
        torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(),
        torch.inference_mode(False),
    ):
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
def observing(model: nn.Module) -> Iterator[None]:
    """Let the model be watched: in evaluation mode, with no gradients, and with the random state kept."""
    with observable(), seeded(0, device_of(model)), in_mode(model, training=False), torch.no_grad():
        yield


@contextmanager
def probing(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Let the model run in either mode without changing its buffers, its attributes or the random state."""
    with seeded(0, device_of(model)), ExitStack() as undo:
        for module in model.modules():
            undo.callback(_restore_attributes, module, dict(vars(module)))
            # It runs on copies, since writing a buffer back would break a backward pass that is pending.
            for name, buffer in module._buffers.items():
                undo.callback(module._buffers.__setitem__, name, buffer)
                module._buffers[name] = None if buffer is None else buffer.clone()
        with in_mode(model, training=training):
            hold_statistics(model)  # A batch norm refuses to train on one sample.
            yield


def _restore_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    for name in vars(module).keys() - attributes.keys():
        del vars(module)[name]
    vars(module).update(attributes)


class _Reached(Exception):
    """Ends a forward pass early, carrying a layer's input and output."""


def run_until(layer: nn.Module | str, model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Run the model only as far as one of its modules, and return that module's input and output."""
    modules = dict(model.named_modules())
    if isinstance(layer, str) and layer not in modules:
        raise InputError(f"The model has no module {layer!r}. The names begin {list(modules)[1:6]}.")
    module = modules[layer] if isinstance(layer, str) else layer

    def stop(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        raise _Reached(arguments[0], output)

    with hooked([module], stop):
        try:
            model(inputs)
        except _Reached as reached:
            return reached.args
    raise InputError(f"This {type(module).__name__} does not run when the model does.")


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
