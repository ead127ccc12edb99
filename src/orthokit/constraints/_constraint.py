"""The constraint over a whole model."""

import warnings
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from orthokit._core.errors import Diverged, InputError
from orthokit._core.hardware import has_fast_bfloat16
from orthokit._core.isolation import no_autocast
from orthokit.constraints._extremes import squared_extremes
from orthokit.constraints._selection import select_layers
from orthokit.constraints._stack import Stack, stacks
from orthokit.constraints._steps import Distance, bjorck_step_, shorten_update_
from orthokit.penalties import (
    LayerReport,
    PenaltyReport,
    Selection,
    in_nested_step,
    orthogonality_error,
    parameter_ids,
    unwrap_optimizer,
)

# From within these limits one step is enough. Past the wider ones, a fixed number of steps is not.
_NEAR_SPREAD, _NEAR_PEAK = 0.5, 2.0
_LOST_SPREAD, _LOST_PEAK = 0.9, 4.0
_MOST_EXTRA_STEPS = 50
# Means can hide one bad singular value, so on a few steps all are computed.
_FIRST_AUDITS, _AUDIT_EVERY, _AUDIT_TOLERANCE = (25, 100), 250, 0.25
# bfloat16 moves singular values by up to 0.005, which a larger update hides. Few rows gain nothing from it.
_BFLOAT16_FROM_UPDATE, _BFLOAT16_FROM_ROWS = 0.02, 96
_ADVICE = "Lower the learning rate, or use attach(optimizer), which shortens large updates."


class OrthogonalConstraint:
    """Keeps ordinary layers orthogonal as they train: ``W ← W − ∇E/8`` after each optimiser step.

    ``E`` is :func:`orthogonality_error`. Either :meth:`attach` the constraint to the optimiser, or call
    :meth:`step` after each of its steps. A checkpoint needs nothing from it.
    A layer that is thrown too far raises an error, and a singular value that strays by over 0.25 a warning.

    Args:
        model: A module whose layers start orthogonal, from ``init.orthogonal_`` or ``orthogonalize_``.
        layers: ``auto`` is every layer but the head. The other choices are the penalty's.
        steps: Steps after each update. More hold the layers closer, and each costs as much as the first.
        max_update: When attached, an update is shortened to about this spectral norm.
        precision: The type of the matrix products. ``auto`` is float32, but when attached on a CPU that
            is quicker in bfloat16, it uses that for updates large enough to hide its rounding.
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
        precision: Literal["auto", "float32", "bfloat16"] = "auto",
        example: Any = None,
    ) -> None:
        if not isinstance(steps, int) or steps < 1:
            raise InputError(f"steps must be a whole number of at least 1, not {steps}.")
        if not max_update > 0:
            raise InputError(f"max_update must be above 0, not {max_update}.")
        if precision not in ("auto", "float32", "bfloat16"):
            raise InputError(f"precision must be 'auto', 'float32' or 'bfloat16', not {precision!r}.")
        self.steps, self.max_update, self.precision = steps, max_update, precision
        self._count, self._has_warned = 0, False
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
        self._audit()

    def attach(self, optimizer: Optimizer) -> RemovableHandle:
        """Shorten large updates and step after each ``optimizer.step``, until ``.remove()`` on the result.

        It reaches only that optimiser's parameters.
        """
        optimizer = unwrap_optimizer(optimizer)
        owned = parameter_ids(optimizer)
        held = stacks((name, layer) for name, layer in self._layers if id(layer.weight) in owned)
        if not held:
            raise InputError(
                "This optimiser holds none of the constrained weights. Build both from the same model."
            )
        saved: list[Tensor] = []

        def before(*_: Any) -> None:
            if not in_nested_step(optimizer):
                saved[:] = [stack.read() for stack in held]

        def after(*_: Any) -> None:
            if not in_nested_step(optimizer):
                for stack in held:
                    self._correct(stack, saved.pop(0))
                self._audit()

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
            use_bfloat16 = self.precision == "bfloat16"
            if before is not None:
                norms = shorten_update_(stack, kernels, before, self.max_update)
                if self.precision == "auto" and _gains_from_bfloat16(kernels):
                    use_bfloat16 = min(norms.min().item(), self.max_update) >= _BFLOAT16_FROM_UPDATE
            for _ in range(self.steps):
                distance = bjorck_step_(stack, kernels, use_bfloat16=use_bfloat16)
            if _reads_values(kernels):
                _finish_(stack, kernels, distance)
            else:
                # NaN passes: the loss will show it, and unlike this assertion that can be caught.
                lost = (distance.spread > _LOST_SPREAD) | (distance.peak > _LOST_PEAK)
                torch._assert_async(~lost.any(), f"A constrained layer is far from orthogonal. {_ADVICE}")
        stack.write(kernels)

    def _audit(self) -> None:
        if self._has_warned or _is_recording():
            return
        self._count += 1
        if self._count in _FIRST_AUDITS or self._count % _AUDIT_EVERY == 0:
            for stack in self._stacks:
                if problem := _stray_value(stack):
                    self._has_warned = True
                    warnings.warn(problem, RuntimeWarning, stacklevel=3)
                    return


def _is_recording() -> bool:
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return torch.compiler.is_compiling() or is_capturing


def _stray_value(stack: Stack) -> str | None:
    kernels = stack.read()
    if not kernels.isfinite().all():
        return None  # The loss shows it.
    with no_autocast(kernels.device):
        values = squared_extremes(kernels, stack.taps, density=2).clamp(min=0).sqrt()
    worst = int((values - 1).abs().argmax())
    if abs((value := values.flatten()[worst].item()) - 1) <= _AUDIT_TOLERANCE:
        return None
    return (
        f"The constraint is not keeping up: {stack.name_of(worst // 2)} has a singular value of {value:.2f}. "
        "Lower the learning rate or the weight decay, or raise steps."
    )


def _gains_from_bfloat16(kernels: Tensor) -> bool:
    is_large = kernels.shape[2] >= _BFLOAT16_FROM_ROWS and kernels.dtype == torch.float32
    return is_large and _reads_values(kernels) and has_fast_bfloat16(kernels.device)


def _reads_values(kernels: Tensor) -> bool:
    """Reading a GPU's values would stall it, and cannot be recorded in a CUDA graph."""
    return kernels.is_cpu


def _finish_(stack: Stack, kernels: Tensor, distance: Distance) -> None:
    """Take more steps until one has started from near enough."""
    for _ in range(_MOST_EXTRA_STEPS):
        if distance.spread.max().item() <= _NEAR_SPREAD and distance.peak.max().item() <= _NEAR_PEAK:
            return
        distance = bjorck_step_(stack, kernels)
    near = (distance.spread <= _NEAR_SPREAD) & (distance.peak <= _NEAR_PEAK)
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


class _Handles(RemovableHandle):
    def __init__(self, *handles: RemovableHandle) -> None:
        self.handles = handles

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
