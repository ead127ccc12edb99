"""Layers of one shape, held as one batch of stride-1 kernels."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from orthokit._core.hardware import at_least_float32
from orthokit.operators import Geometry, Layer, from_taps, to_taps
from orthokit.penalties import fourier_errors

# Larger layers gain nothing from sharing a batch.
_MOST_STACKED_WEIGHTS = 2**19


class Stack:
    """Treats alike layers as the groups of one layer.

    Their kernels are ``(taps, matrices, rows, columns)`` with ``rows <= columns``, in at least float32.
    """

    def __init__(self, layers: dict[str, Layer]) -> None:
        self.names, self.layers = list(layers), list(layers.values())
        geometry = Geometry.of(self.layers[0])
        self.geometry = geometry._replace(groups=geometry.groups * len(layers))
        self.taps, self.tall = geometry.taps, geometry.outputs > geometry.columns

    def read(self) -> Tensor:
        """Return a copy of the layers' kernels."""
        weights = [layer.weight.detach() for layer in self.layers]
        taps = to_taps(torch.cat(weights) if len(weights) > 1 else weights[0], self.geometry)
        taps = taps.mT if self.tall else taps
        kernels = taps.new_empty(taps.shape, dtype=at_least_float32(taps.dtype)).copy_(taps)
        return kernels.view(math.prod(self.taps), *taps.shape[-3:])

    def write(self, kernels: Tensor) -> None:
        """Set the layers' weights."""
        for layer, weight in zip(self.layers, self._weights(kernels).chunk(len(self.layers)), strict=True):
            layer.weight.detach().copy_(weight)

    def gradients(self, kernels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each matrix's orthogonality error, and its gradient within the kernel's window."""
        errors, gradients = fourier_errors(kernels, self.taps, gradient=True)
        assert gradients is not None
        return errors, self.within_window(gradients)

    def within_window(self, kernels: Tensor) -> Tensor:
        """Zero, in place, the entries that stand for no weight: a stride need not divide the kernel."""
        geometry = self.geometry
        # Columns run over the phases and then the inputs, wherever there is more than one tap.
        split = self._as_taps(kernels).unflatten(-1, (*geometry.phases, geometry.inputs))
        for axis, (size, phases) in enumerate(zip(geometry.kernel, geometry.phases, strict=True)):
            if used := size % phases:
                last_tap = split.select(axis, -1)
                last_tap.narrow(len(self.taps) + 1 + axis, used, phases - used).zero_()
        return kernels

    def name_of(self, matrix: int) -> str:
        """Return the name of the layer that holds this matrix of the batch."""
        return self.names[matrix * len(self.names) // self.geometry.groups] or "the layer"

    def _as_taps(self, kernels: Tensor) -> Tensor:
        return (kernels.mT if self.tall else kernels).view(*self.taps, *self.geometry[:2], -1)

    def _weights(self, kernels: Tensor) -> Tensor:
        return from_taps(self._as_taps(kernels), self.geometry)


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
