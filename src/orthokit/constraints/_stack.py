"""Layers of one shape, held as one batch of stride-1 kernels."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from orthokit._core.hardware import at_least_float32
from orthokit.operators import Geometry, Layer
from orthokit.penalties import fourier_errors, suits_toom_cook, toom_cook_errors

# Larger layers gain nothing from sharing a batch.
_MOST_STACKED_WEIGHTS = 2**19


class Stack:
    """Treats alike layers as the groups of one layer.

    Their kernels are ``(taps, matrices, rows, columns)`` with ``rows <= columns``, in at least float32.
    The layout is worked out once, so that a step reads or writes a layer with one strided copy.
    ``precise`` forgoes a quicker form of the gradient that amplifies rounding.
    """

    def __init__(self, layers: dict[str, Layer], *, precise: bool = False) -> None:
        self.names, self.layers = list(layers), list(layers.values())
        self.geometry = geometry = Geometry.of(self.layers[0])
        self.taps = geometry.taps
        self._suits_toom_cook = suits_toom_cook(geometry) and not precise
        sides = sorted((geometry.outputs, geometry.columns))
        self.shape = (math.prod(self.taps), len(layers) * geometry.groups, *sides)
        split = _split_view(torch.empty(self.shape, device="meta"), geometry)
        self._split = split.shape, split.stride()
        # A stride need not divide the kernel, and then the last tap lacks some phases.
        self._padded = [taps * phases for taps, phases in zip(self.taps, geometry.phases, strict=True)]
        self._missing = [full - size for full, size in zip(self._padded, geometry.kernel, strict=True)]
        self._padding = [side for count in reversed(self._missing) for side in (0, count)]

    def read(self, weights: Sequence[Tensor] | None = None) -> Tensor:
        """Return a copy of the layers' kernels, or the kernels of these weights in their place."""
        weights = weights or [layer.weight.detach() for layer in self.layers]
        kernels = weights[0].new_empty(self.shape, dtype=at_least_float32(weights[0].dtype))
        for place, weight in zip(kernels.as_strided(*self._split), weights, strict=True):
            place.copy_((pad(weight, self._padding) if any(self._missing) else weight).view(place.shape))
        return kernels

    def write(self, kernels: Tensor) -> None:
        """Set the layers' weights."""
        for place, layer in zip(kernels.as_strided(*self._split), self.layers, strict=True):
            weight = layer.weight.detach()
            if any(self._missing):
                padded = place.reshape(*weight.shape[:2], *self._padded)
                weight.copy_(padded[tuple(map(slice, weight.shape))])
            else:
                weight.view(place.shape).copy_(place)

    def gradients(self, kernels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each matrix's orthogonality error, and its gradient within the kernel's window."""
        is_quicker = self._suits_toom_cook and kernels.is_cpu and kernels.dtype == torch.float32
        errors, gradients = (toom_cook_errors if is_quicker else fourier_errors)(kernels, self.taps, True)
        assert gradients is not None
        for axis, missing in enumerate(self._missing):
            if missing:
                gradients = gradients.contiguous()
                last_tap = gradients.as_strided(*self._split).select(4 + 2 * axis, -1)
                last_tap.narrow(4 + 2 * axis, -missing, missing).zero_()
        return errors, gradients

    def name_of(self, matrix: int) -> str:
        """Return the name of the layer that holds this matrix of the batch."""
        return self.names[matrix // self.geometry.groups] or "the layer"


def _split_view(kernels: Tensor, geometry: Geometry) -> Tensor:
    """View kernels as padded weights: ``(layers, groups, outputs, inputs, tap, phase, tap, phase, ...)``."""
    axes, (groups, outputs, inputs) = len(geometry.kernel), geometry[:3]
    kernels = kernels.mT if outputs > geometry.columns else kernels
    # Columns may come in any order. With one tap the weight's own copies fastest, and else a long last axis.
    if len(kernels) == 1:
        split = kernels.view(*geometry.taps, -1, groups, outputs, inputs, *geometry.phases)
    else:
        split = kernels.view(*geometry.taps, -1, groups, outputs, *geometry.phases, inputs).movedim(
            -1, axes + 3
        )
    return split.permute(
        *range(axes, axes + 4), *(dim for tap in range(axes) for dim in (tap, axes + 4 + tap))
    )


def stacks(layers: Iterable[tuple[str, Layer]]) -> list[Stack]:
    """Group named layers by shape, device and type."""
    alike = defaultdict(list)
    for name, layer in layers:
        alike[Geometry.of(layer), layer.weight.device, layer.weight.dtype].append((name, layer))
    result = []
    for group in alike.values():
        size = max(1, _MOST_STACKED_WEIGHTS // group[0][1].weight.numel())
        result += [Stack(dict(group[start : start + size])) for start in range(0, len(group), size)]
    return result


def squared_norms(kernels: Tensor) -> Tensor:
    """Return the squared Frobenius norm of each matrix's kernel."""
    # Row by row, because one long float32 norm loses digits on the CPU.
    return torch.linalg.vector_norm(kernels, dim=3).square_().sum((0, 2))
