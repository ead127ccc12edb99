"""The constraint over a whole model."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from orthokit._core.errors import Diverged, InputError
from orthokit._core.isolation import no_autocast
from orthokit.constraints._selection import select_layers
from orthokit.constraints._stack import Stack, stacks
from orthokit.constraints._steps import Distance, bjorck_step_, shorten_update_
from orthokit.penalties import LayerReport, PenaltyReport, Selection, orthogonality_error, parameter_ids

# From within these limits one step is enough. Past the wider ones, a fixed number of steps is not.
_NEAR_SPREAD, _NEAR_PEAK = 0.5, 2.0
_LOST_SPREAD, _LOST_PEAK = 1.0, 4.0
_MOST_EXTRA_STEPS = 50
_ADVICE = "Lower the learning rate, or use attach(optimizer), which shortens large updates."


class OrthogonalConstraint:
    """Keeps ordinary layers orthogonal as they train: ``W ← W − ∇E/8`` after each optimiser step.

    ``E`` is :func:`orthogonality_error`. Either :meth:`attach` the constraint to the optimiser, or call
    :meth:`step` after each of its steps. It keeps no state, so a checkpoint needs nothing from it.

    Args:
        model: A module whose layers start orthogonal, from ``init.orthogonal_`` or ``orthogonalize_``.
        layers: ``auto`` is every layer but the head. The other choices are the penalty's.
        steps: Steps after each update. More hold the layers closer, and each costs as much as the first.
        max_update: When attached, an update is shortened to about this spectral norm.
        example: An input, to find the head by. By default a small one is guessed.

    >>> from orthokit.init import orthogonal_
    >>> layer = orthogonal_(nn.Conv2d(8, 8, 3))
    >>> optimizer = torch.optim.SGD(layer.parameters(), lr=1e-4)
    >>> handle = OrthogonalConstraint(layer).attach(optimizer)
    >>> for _ in range(20):
    ...     optimizer.zero_grad()
    ...     layer(torch.ones(1, 8, 5, 5)).sum().backward()
    ...     optimizer.step()
    >>> orthogonality_error(layer).item() < 0.01
    True
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Selection = "auto",
        *,
        steps: int = 1,
        max_update: float = 0.3,
        example: Any = None,
    ) -> None:
        if not isinstance(steps, int) or steps < 1:
            raise InputError(f"steps must be a whole number of at least 1, not {steps}.")
        if not max_update > 0:
            raise InputError(f"max_update must be above 0, not {max_update}.")
        self.steps, self.max_update = steps, max_update
        self._rows = select_layers(model, layers, example)
        self._layers = [(name, layer) for name, layer, reason in self._rows if reason is None]
        self._stacks = stacks(self._layers)
        for stack in self._stacks:
            _check_start(stack)

    def step(self) -> None:
        """Move every layer back toward orthogonal.

        If an update has thrown a layer far, a CPU takes more steps, and raises if they do not bring it back.
        A GPU is never waited for, so there a device-side assertion reports such a layer.
        """
        for stack in self._stacks:
            self._correct(stack, None)

    def attach(self, optimizer: Optimizer) -> RemovableHandle:
        """Shorten large updates and step after each ``optimizer.step``, until ``.remove()`` on the result.

        It reaches only that optimiser's parameters.
        """
        # Accelerate's and Lightning's wrappers pass the step on to the real optimiser, which runs the hooks.
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        owned = parameter_ids(optimizer)
        held = stacks((name, layer) for name, layer in self._layers if id(layer.weight) in owned)
        if not held:
            raise InputError(
                "This optimiser holds none of the constrained weights. Build both from the same model."
            )
        saved: list[Tensor] = []

        def before(*_: Any) -> None:
            if not _in_nested_step(optimizer):
                saved[:] = [stack.read() for stack in held]

        def after(*_: Any) -> None:
            if not _in_nested_step(optimizer):
                for stack in held:
                    self._correct(stack, saved.pop(0))

        return _Handles(optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after))

    @torch.no_grad()
    def report(self) -> PenaltyReport:
        """Return each layer's orthogonality error, or the reason why it is skipped."""
        return PenaltyReport(
            LayerReport(
                name, tuple(layer.weight.shape), None if reason else orthogonality_error(layer).item(), reason
            )
            for name, layer, reason in self._rows
        )

    def _correct(self, stack: Stack, before: Tensor | None) -> None:
        kernels = stack.read()
        with no_autocast(kernels.device):
            if before is not None:
                shorten_update_(stack, kernels, before, self.max_update)
            for _ in range(self.steps):
                distance = bjorck_step_(stack, kernels)
            if _reads_values(kernels):
                _finish_(stack, kernels, distance)
            else:
                # NaN passes: the loss will show it, and unlike this assertion that can be caught.
                lost = (distance.spread > _LOST_SPREAD) | (distance.peak > _LOST_PEAK)
                torch._assert_async(~lost.any(), f"A constrained layer is far from orthogonal. {_ADVICE}")
        stack.write(kernels)


def _reads_values(kernels: Tensor) -> bool:
    """Reading a GPU's values would stall it, and cannot be recorded in a CUDA graph."""
    return kernels.is_cpu


def _finish_(stack: Stack, kernels: Tensor, distance: Distance) -> None:
    """Take more steps until one has started from near enough."""
    for _ in range(_MOST_EXTRA_STEPS):
        near = (distance.spread <= _NEAR_SPREAD) & (distance.peak <= _NEAR_PEAK)
        if near.all():
            return
        distance = bjorck_step_(stack, kernels)
    name = stack.name_of(int(near.int().argmin()))
    if not kernels.isfinite().all():
        raise Diverged(f"The weights of {name} have overflowed or become NaN. Lower the learning rate.")
    raise Diverged(f"An update threw {name} too far from orthogonal to bring it back. {_ADVICE}")


def _check_start(stack: Stack) -> None:
    kernels = stack.read()
    with no_autocast(kernels.device):
        near = bjorck_step_(stack, kernels).spread <= _NEAR_SPREAD
    if not near.all():
        raise InputError(
            f"The constraint keeps layers orthogonal, and {stack.name_of(int(near.int().argmin()))} does not "
            "start so. First call init.orthogonal_(model) on a new model, or orthogonalize_(model) on a "
            "trained one."
        )


def _in_nested_step(optimizer: Optimizer) -> bool:
    """Return whether the calling hook is run by ``super().step()``, inside a step that runs it too.

    Counting calls would go wrong for good after an exception, so the call stack is read.
    """
    frame = inspect.currentframe()
    wrapper = frame = frame and frame.f_back and frame.f_back.f_back
    while wrapper and frame and (frame := frame.f_back):
        if frame.f_code is wrapper.f_code and frame.f_locals.get("self") is optimizer:
            return True
    return False


class _Handles(RemovableHandle):
    def __init__(self, *handles: RemovableHandle) -> None:
        self.handles = handles

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
