"""Moving trained layers to nearby orthogonal ones."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import no_autocast
from orthokit.constraints._extremes import deviation_bound
from orthokit.constraints._factors import fit_factors
from orthokit.constraints._selection import select_layers
from orthokit.constraints._stack import Stack, squared_norms
from orthokit.constraints._steps import bjorck_step_
from orthokit.penalties import Selection

Model = TypeVar("Model", bound=nn.Module)

# A kernel is near orthogonal if |σ² − 1| is below these, in the root mean square and at the worst.
_NEAR_SPREAD, _NEAR_DEVIATION = 0.4, 0.95
_PRECISE_BELOW = 5e-4
_PLAIN_STEPS, _MOST_STEPS_NEAR, _MOST_STEPS_FAR = 10, 5000, 500


@torch.no_grad()
def orthogonalize_(
    module: Model, tolerance: float = 1e-3, *, layers: Selection = "auto", example: Any = None
) -> Model:
    """Move a trained layer or model to a nearby orthogonal one: ``|σ − 1| ≤ tolerance``.

    That holds for each singular value ``σ`` of a layer on a periodic input of any size. A model that was
    trained under :class:`OrthogonalConstraint` barely changes; any other needs fine-tuning afterwards.
    On an error no weight is changed.

    Args:
        module: A linear, convolutional or transposed layer, or a model.
        tolerance: How far a singular value may be from 1.
        layers: ``auto`` is every layer but the head. The other choices are the penalty's.
        example: An input, to find the head by. By default a small one is guessed.

    >>> from orthokit import singular_values
    >>> values = singular_values(orthogonalize_(nn.Conv2d(8, 8, 3)), 32)
    >>> bool((values - 1).abs().max() < 1e-3)
    True
    """
    results = []
    for name, layer, reason in select_layers(module, layers, example):
        if reason is None:
            stack = Stack({name: layer}, precise=tolerance < _PRECISE_BELOW)
            with no_autocast(layer.weight.device):
                results.append((stack, _orthogonal_kernels(stack, _allowed_deviation(stack, tolerance))))
    for stack, kernels in results:
        stack.write(kernels)
    return module


def _allowed_deviation(stack: Stack, tolerance: float) -> float:
    """Return the ``|σ² − 1|`` that meets the tolerance even after the weight is rounded to its type."""
    dtype = stack.layers[0].weight.dtype
    rounding = torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else 16)
    if not 2 * rounding <= tolerance < 1:
        raise InputError(
            f"For {dtype} weights, tolerance must be from {2 * rounding:.2g} to 1, not {tolerance}."
        )
    return 1 - (1 - tolerance + rounding) ** 2


def _orthogonal_kernels(stack: Stack, allowed: float) -> Tensor:
    """Descend on the error from near an orthogonal kernel, and from afar fit a product of factors.

    From afar, descent on a square response often ends at a singular value of 0 that no small change can
    remove. On any other it does not, and may end nearer than the factors do, so there both are tried.
    """
    original, (rows, columns) = stack.read(), stack.shape[2:]
    if not original.isfinite().all():
        raise InputError(f"The weight of {stack.name_of(0)} holds NaN or infinity.")
    if _is_within(stack, original, allowed):
        return original
    tiny = torch.finfo(original.dtype).tiny
    start = original / original.abs().amax((0, 2, 3), True).clamp(min=tiny)
    start *= (rows / squared_norms(start).clamp(min=0.5)).sqrt().view(-1, 1, 1)
    if len(start) > 1 and _is_within(stack, start, _NEAR_DEVIATION, _NEAR_SPREAD):
        for kernels, is_done in itertools.islice(_descend(stack, start, allowed), _MOST_STEPS_NEAR):
            if is_done:
                return kernels
        raise InputError(f"{stack.name_of(0)} did not come within the tolerance. Give a larger one.")
    weight = stack.layers[0].weight
    fitted = stack.read([fit_factors(weight, stack.geometry).to(weight.device, original.dtype)])
    if len(start) > 1 and rows < columns:
        distance = squared_norms(fitted - start).sum()
        for kernels, is_done in itertools.islice(_descend(stack, start, allowed), _MOST_STEPS_FAR):
            if squared_norms(kernels - start).sum() >= distance:
                break
            if is_done:
                return kernels
    return fitted


def _is_within(stack: Stack, kernels: Tensor, deviation: float, spread: float = math.inf) -> bool:
    """Try the root mean square first, since it is cheap and never above the largest."""
    measured = bjorck_step_(stack, kernels.clone()).spread.max().item()
    return measured <= min(spread, deviation) and deviation_bound(kernels, stack.taps) <= deviation


def _descend(stack: Stack, kernels: Tensor, allowed: float) -> Iterator[tuple[Tensor, bool]]:
    """Take Björck steps with Nesterov's momentum, and yield each result with whether it is good enough.

    The error is quartic in some directions, where plain steps crawl.
    """
    previous, check_at = kernels, allowed / 4
    for step in itertools.count(-_PLAIN_STEPS):
        momentum = max(0, step) / (max(0, step) + 2.5)
        previous, kernels = kernels, torch.lerp(previous, kernels, 1 + momentum)
        spread, is_done = bjorck_step_(stack, kernels).spread.max().item(), False
        if spread < check_at:
            deviation = deviation_bound(kernels, stack.taps)
            is_done = deviation <= allowed
            check_at = 0.9 * spread * allowed / max(deviation, allowed)
        yield kernels, is_done
