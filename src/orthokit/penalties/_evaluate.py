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
from orthokit.penalties._fourier import conv
from orthokit.penalties._kind import PenaltyKind, penalty_kind
from orthokit.penalties._toom_cook import suits_toom_cook, toom_cook_errors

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
    gradients: Sequence[Tensor]


class _Layout(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    strides: tuple[int, ...]


Job = Callable[[], Evaluation]


def _in_turn(jobs: list[Job]) -> list[Evaluation]:
    return [job() for job in jobs]


def evaluate(
    weights: Sequence[Tensor],
    geometries: tuple[Geometry, ...],
    formula: Formula,
    *,
    gradient: bool,
    run: Callable[[list[Job]], list[Evaluation]] = _in_turn,
) -> Evaluation:
    """Evaluate the formula on weights that need no gradient tracking. ``run`` calls independent jobs."""
    layouts = tuple([(weight.device, weight.dtype, weight.stride()) for weight in weights])
    batches, order = _plan(geometries, layouts, formula, penalty_kind(formula.kind))
    parts = run([functools.partial(batch, weights, gradient) for batch in batches])
    gradients = [one for part in parts for one in part.gradients]
    total = torch.stack([part.total.to(weights[0].device) for part in parts]).sum()
    return Evaluation(total, [gradients[position] for position in order] if gradient else [])


class _Batch:
    """Layers of one shape and layout, as the groups of one layer. Their gradients lie in one buffer."""

    def __init__(
        self, indices: list[int], geometry: Geometry, layout: _Layout, formula: Formula, kind: PenaltyKind
    ) -> None:
        self.indices, self.squared, self.errors = indices, formula.squared, kind.errors
        shape = geometry.weight_shape
        like = torch.empty_like(torch.empty_strided(shape, layout.strides, dtype=torch.uint8, device="cpu"))
        self.shape, self.strides = (len(indices), *shape), (like.numel(), *like.stride())
        self.contiguous = like.is_contiguous()
        self.dtype = _product_type(formula.products if kind.allows_bfloat16 else "float32", layout, shape)
        # A float16 gradient could overflow before the strength has scaled it down.
        self.gradient_dtype = at_least_float32(layout.dtype)
        geometry = geometry.flattened() if kind.flattened else geometry
        # The smaller Gram matrix gives the part of the error that training can remove, with no subtraction.
        self.tall = geometry.outputs > geometry.columns
        # A GPU may round float32 products to ten bits, and is limited by memory more than by products.
        on_cpu_in_float32 = layout.device.type == "cpu" and self.dtype == torch.float32
        if kind is conv and on_cpu_in_float32 and suits_toom_cook(geometry):
            self.errors = toom_cook_errors
            if not self.tall and geometry.kernel == (3,) * len(geometry.kernel):
                self.errors = functools.partial(toom_cook_errors, stride=geometry.stride)
                geometry = geometry._replace(stride=(1,) * len(geometry.stride))
        self.geometry, self.joined = geometry, geometry._replace(groups=geometry.groups * len(indices))

    def __call__(self, weights: Sequence[Tensor], gradient: bool) -> Evaluation:
        layers = [to_taps(weights[index], self.geometry) for index in self.indices]
        with no_autocast(layers[0].device):
            kernels = self._stack(layers)
            values, gradients = self.errors(kernels, self.geometry.taps, gradient)
        if not self.squared:
            values = values.view(len(layers), -1).sum(1).sqrt()
        if gradients is None or not gradient:
            return Evaluation(values.sum(), ())
        buffer = self._as_weights(gradients.reshape(*self.geometry.taps, *kernels.shape[1:]))
        if not self.squared:
            # The root has no derivative at zero, where the layer is orthogonal: leave the gradient at zero.
            buffer.movedim(0, -1).mul_(torch.where(values > 0, 0.5 / values, 0))
        return Evaluation(values.sum(), buffer.unbind())

    def _stack(self, layers: list[Tensor]) -> Tensor:
        """Join layers' taps as ``(taps, layers * groups, rows, columns)``, converting them in one pass."""
        *taps, groups, rows, columns = (layers[0].mT if self.tall else layers[0]).shape
        count = math.prod(taps)
        if count == 1 or len(layers) == 1:  # Products read a matrix where it lies, either way round.
            joined = (torch.cat(layers, -3) if len(layers) > 1 else layers[0]).to(self.dtype)
            return (joined.mT if self.tall else joined).reshape(count, -1, rows, columns)
        joined = layers[0].new_empty(*taps, len(layers), groups, rows, columns, dtype=self.dtype)
        for place, layer in zip((joined.mT if self.tall else joined).unbind(-4), layers, strict=True):
            place.copy_(layer)
        return joined.view(count, -1, rows, columns)

    def _as_weights(self, taps: Tensor) -> Tensor:
        """Return ``(layers, *weight.shape)`` with the weights' strides. A matrix often needs no copy."""
        joined = from_taps(taps.mT if self.tall else taps, self.joined).unflatten(0, self.shape[:2])
        if self.contiguous and joined.is_contiguous() and joined.dtype == self.gradient_dtype:
            return joined.as_strided(self.shape, self.strides)
        return joined.new_empty_strided(self.shape, self.strides, dtype=self.gradient_dtype).copy_(joined)


@functools.lru_cache(256)
def _plan(
    geometries: tuple[Geometry, ...],
    layouts: tuple[tuple[torch.device, torch.dtype, tuple[int, ...]], ...],
    formula: Formula,
    kind: PenaltyKind,
) -> tuple[list[_Batch], list[int]]:
    """Return the batches, and each layer's position among all of theirs."""
    alike = defaultdict(list)
    for index, (geometry, layout) in enumerate(zip(geometries, layouts, strict=True)):
        alike[geometry, _Layout(*layout)].append(index)
    batches = []
    for (geometry, layout), indices in alike.items():
        most = _CPU_BATCH if layout.device.type == "cpu" else _GPU_BATCH
        size = max(1, most // math.prod(geometry.weight_shape))
        for start in range(0, len(indices), size):
            batches.append(_Batch(indices[start : start + size], geometry, layout, formula, kind))
    joined = [index for batch in batches for index in batch.indices]
    return batches, sorted(range(len(joined)), key=joined.__getitem__)


def _product_type(products: str, layout: _Layout, shape: tuple[int, ...]) -> torch.dtype:
    use_bfloat16 = products == "bfloat16"
    if products == "quickest":
        small = layout.device.type == "cpu" and math.prod(shape) < _CPU_BFLOAT16_FROM
        use_bfloat16 = has_fast_bfloat16(layout.device) and layout.dtype != torch.float64 and not small
    return torch.bfloat16 if use_bfloat16 else at_least_float32(layout.dtype)
