"""An upper bound on the spectral norm of a convolution, from its frequency response, in float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit.operators import Geometry, dft_rows, distinct_frequencies, to_taps

_EPSILON = torch.finfo(torch.float64).eps
# The search over frequencies ends once the bound on the squared norm is this tight, or its work is spent.
_TOLERANCE = 4e-4
_WORK, _FEWEST_FREQUENCIES = 3e8, 200
_BAND_ENTRIES = 2**20


class Axis(NamedTuple):
    """How a kernel moves along one spatial axis."""

    length: int
    """Of the input, with any padding."""
    kernel: int
    stride: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def transposed(self) -> "Axis":
        """Return the axis of the convolution whose adjoint, cropped, is the transposed layer on this one."""
        return self._replace(length=(self.length - 1) * self.stride + self.extent)

    def wraps_at(self, period: int) -> bool:
        """Return whether the outputs on an input with this period are distinct ones of the periodic layer."""
        outputs = (self.length - self.extent) // self.stride + 1
        return period % self.stride == 0 and outputs * self.stride <= period


def convolution_bound(weight: Tensor, groups: int, axes: Sequence[Axis]) -> float:
    """Return a bound on the norm of the convolution that is periodic on each axis's ``length``.

    The length is rounded up to the stride. The convolution that does not wrap is a submatrix of that one.
    With no axes, ``weight`` is ``groups`` matrices, one above the other.
    """
    weight = weight.detach().to("cpu", torch.float64)
    scale = weight.abs().max().item() if weight.numel() else 0.0
    if not math.isfinite(scale):
        raise InputError("A weight holds NaN or infinity, so there is no bound.")
    if scale == 0:
        return 0.0
    strides = tuple(axis.stride // math.gcd(axis.stride, axis.dilation) for axis in axes)
    geometry = Geometry(groups, len(weight) // groups, weight.shape[1], tuple(weight.shape[2:]), strides)
    grid = tuple(1 if taps == 1 else _grid_size(axis) for axis, taps in zip(axes, geometry.taps, strict=True))
    kernel = to_taps(weight / scale, geometry)
    kernel = kernel if axes else kernel[None]
    kernel = (kernel.mT if geometry.outputs > geometry.columns else kernel).contiguous()
    # The transform, the Gram matrix and its eigenvalues each err by at most a few ε·size·‖response‖².
    response_size = torch.linalg.matrix_norm(kernel).flatten(0, -2).sum(0).max().item()
    rounding = 16 * _EPSILON * (sum(kernel.shape[-2:]) + math.prod(geometry.taps)) * response_size**2
    return scale * math.sqrt(_largest_eigenvalue(kernel, grid or (1,)) + rounding)


def _grid_size(axis: Axis) -> int:
    """Return how many frequencies differ. Taps lie ``spacing`` output positions apart."""
    positions = -(-axis.length // axis.stride)
    spacing = axis.dilation // math.gcd(axis.stride, axis.dilation)
    return positions // math.gcd(positions, spacing)


def _largest_eigenvalue(kernel: Tensor, grid: tuple[int, ...]) -> float:
    """Bound the eigenvalues of the response's Gram matrix ``G`` on the grid, visiting few of a large one.

    For a unit ``u``, ``uᴴ·G·u`` is a trigonometric polynomial. By Bernstein's inequality, at a phase ``θ``
    from its maximum it has fallen by at most ``θ²/4`` of its range. So coarse cells bound all frequencies,
    and only those near the top need splitting. An orthogonal layer has no range, and needs no splitting.
    """
    degrees = torch.tensor(kernel.shape[:-3], device="cpu") - 1
    coarse = (4 * degrees).clamp(min=1)
    grid_count, cells = math.prod(grid) / 2, distinct_frequencies(tuple(coarse.tolist()))[0]
    if grid_count <= 2 * len(cells):
        return _eigenvalue_range(kernel, distinct_frequencies(grid)[0])[1].max().item()
    lowest, values = _eigenvalue_range(kernel, cells)
    best, spent = values.max().item(), len(cells)
    # Sampling at four points for each degree misses at most a factor √2 of the amplitude on each axis.
    middle, amplitude = (best + lowest) / 2, (best - lowest) / 2 * math.sqrt(2) ** int((degrees > 0).sum())
    lower, upper = max(0.0, middle - amplitude), middle + amplitude
    half_width = (degrees > 0) / (2 * coarse.double())
    most = max(_FEWEST_FREQUENCIES, _WORK / (kernel.shape[-3] * (kernel.shape[-2] + 16) ** 3))
    while True:
        fall = (upper - lower) * (2 * math.pi * (degrees * half_width).sum().item()) ** 2 / 4
        upper = min(upper, values.max().item() + fall)
        if upper <= best * (1 + _TOLERANCE):
            return upper
        half_width = half_width / 2
        cells = _split(cells[values >= best - fall], half_width)
        spent += len(cells)
        if grid_count <= min(spent, most):
            return _eigenvalue_range(kernel, distinct_frequencies(grid)[0])[1].max().item()
        if spent > most:
            return upper
        values = _eigenvalue_range(kernel, cells)[1]
        best = max(best, values.max().item())


def _split(cells: Tensor, offsets: Tensor) -> Tensor:
    """Halve each cell along every axis that has an offset, and return the new centres."""
    for offset in offsets.diag()[offsets > 0]:
        cells = torch.cat([cells - offset, cells + offset])
    return cells


def _eigenvalue_range(kernel: Tensor, frequencies: Tensor) -> tuple[float, Tensor]:
    """Return the least eigenvalue of the response's Gram matrices, and the largest at each frequency."""
    taps, matrices = tuple(kernel.shape[:-3]), kernel.shape[-3:]
    flat = kernel.view(math.prod(taps), -1)
    lowest, highest = math.inf, []
    for band in frequencies.split(max(1, _BAND_ENTRIES // max(flat.shape))):
        response = flat
        if len(flat) > 1:
            rows = dft_rows(band, taps)
            response = torch.complex(rows.real @ flat, rows.imag @ flat)
        response = response.view(-1, *matrices)
        values = torch.linalg.eigvalsh(response @ response.mH)
        lowest = min(lowest, values.min().item())
        highest.append(values.amax((1, 2)))
    return lowest, torch.cat(highest)
