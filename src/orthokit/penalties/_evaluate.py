"""The value and gradient of a penalty over many layers, with the layers of one shape batched."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orthokit._core.hardware import at_least_float32, has_fast_bfloat16
from orthokit._core.isolation import no_autocast
from orthokit.operators import Geometry, from_taps, to_taps
from orthokit.penalties._kind import penalty_kind

# Weights in a batch of layers. Layers larger than this gain nothing from sharing one.
_CPU_BATCH, _GPU_BATCH = 2**18, 2**24
# With fewer weights in a layer, a CPU is quicker in float32.
_CPU_BFLOAT16_FROM = 2**12


class Formula(NamedTuple):
    """What to compute of each layer."""

    kind: str = "conv"
    squared: bool = True
    products: str = "float32"
    """The type of the products: at least ``float32``, ``bfloat16``, or the ``quickest`` of the two."""


class Evaluation(NamedTuple):
    """The sum over layers, and each weight's gradient if it was asked for."""

    total: Tensor
    gradients: list[Tensor]


Job = Callable[[], Tensor]


def _in_turn(jobs: list[Job]) -> list[Tensor]:
    return [job() for job in jobs]


def evaluate(
    weights: Sequence[Tensor],
    geometries: Sequence[Geometry],
    formula: Formula,
    *,
    gradient: bool,
    run: Callable[[list[Job]], list[Tensor]] = _in_turn,
) -> Evaluation:
    """Evaluate the formula on weights that need no gradient tracking. ``run`` calls independent jobs."""
    # A float16 gradient could overflow before the strength has scaled it down.
    gradients = [
        torch.empty_like(weight, dtype=at_least_float32(weight.dtype)) for weight in weights if gradient
    ]
    jobs: list[Job] = [
        functools.partial(
            _evaluate_batch,
            [weights[index] for index in batch],
            geometries[batch[0]],
            formula,
            [gradients[index] for index in batch if gradient],
        )
        for batch in _batches(weights, geometries)
    ]
    return Evaluation(functools.reduce(lambda a, b: a + b.to(a.device), run(jobs)), gradients)


def _batches(weights: Sequence[Tensor], geometries: Sequence[Geometry]) -> list[list[int]]:
    alike = defaultdict(list)
    for index, (weight, geometry) in enumerate(zip(weights, geometries, strict=True)):
        alike[geometry, weight.device, weight.dtype].append(index)
    batches = []
    for indices in alike.values():
        first = weights[indices[0]]
        size = max(1, (_CPU_BATCH if first.is_cpu else _GPU_BATCH) // first.numel())
        batches += [indices[start : start + size] for start in range(0, len(indices), size)]
    return batches


def _evaluate_batch(
    weights: list[Tensor], geometry: Geometry, formula: Formula, gradients: list[Tensor]
) -> Tensor:
    """Return the sum of the layers' values, and fill in ``gradients`` unless it is empty."""
    kind = penalty_kind(formula.kind)
    if kind.flattened:
        geometry = geometry.flattened()
    first = weights[0]
    dtype = _product_type(formula.products if kind.allows_bfloat16 else "float32", first)
    # The smaller Gram matrix gives the part of the error that training can remove, with no subtraction.
    tall = geometry.outputs > geometry.columns
    with no_autocast(first.device):
        kernels = _stack([to_taps(weight, geometry) for weight in weights], dtype, tall)
        values, tap_gradients = kind.errors(kernels, geometry.taps, bool(gradients))
    if not formula.squared:
        values = values.view(len(weights), -1).sum(1).sqrt()
    if tap_gradients is not None and gradients:
        tap_gradients = tap_gradients.view(*geometry.taps, len(weights), geometry.groups, *kernels.shape[2:])
        for out, taps in zip(
            gradients, (tap_gradients.mT if tall else tap_gradients).unbind(-4), strict=True
        ):
            out.copy_(from_taps(taps, geometry))
        if not formula.squared:
            # The root has no derivative at zero, where the layer is orthogonal: leave the gradient at zero.
            torch._foreach_mul_(gradients, torch.where(values > 0, 0.5 / values, 0).unbind())
    return values.sum()


def _stack(layers: list[Tensor], dtype: torch.dtype, tall: bool) -> Tensor:
    """Join layers' taps as ``(taps, layers * groups, rows, columns)``, converting them in the same pass."""
    *taps, groups, outputs, columns = layers[0].shape
    count = math.prod(taps)
    rows, columns = sorted((outputs, columns))
    if count == 1 or len(layers) == 1:  # Products read a matrix where it lies, either way round.
        joined = (torch.cat(layers, -3) if len(layers) > 1 else layers[0]).to(dtype)
        return (joined.mT if tall else joined).reshape(count, -1, rows, columns)
    joined = layers[0].new_empty(*taps, len(layers), groups, rows, columns, dtype=dtype)
    for place, layer in zip((joined.mT if tall else joined).unbind(-4), layers, strict=True):
        place.copy_(layer)
    return joined.view(count, -1, rows, columns)


def _product_type(products: str, weight: Tensor) -> torch.dtype:
    use_bfloat16 = products == "bfloat16"
    if products == "quickest":
        small = weight.is_cpu and weight.numel() < _CPU_BFLOAT16_FROM
        use_bfloat16 = has_fast_bfloat16(weight.device) and weight.dtype != torch.float64 and not small
    return torch.bfloat16 if use_bfloat16 else at_least_float32(weight.dtype)
