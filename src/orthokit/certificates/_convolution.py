"""An upper bound on the spectral norm of a convolution, from its frequency response, in float64."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit.operators import Geometry, dft_rows, distinct_frequencies, to_taps

_EPSILON = torch.finfo(torch.float64).eps
# The search over frequencies ends once the bound on the squared norm is this tight, or its work is spent.
_TOLERANCE = 4e-4
_WORK, _FEWEST_FREQUENCIES = 3e8, 200
_BAND_ENTRIES = 2**17
# About this many Cholesky factorisations cost as much as one set of eigenvalues.
_CHOLESKY_GAIN = 6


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
    # The transforms, the Gram matrix and its eigenvalues each err by at most a few ε·size·‖response‖².
    response_size = torch.linalg.matrix_norm(kernel).flatten(0, -2).sum(0).max().item()
    size = sum(kernel.shape[-2:]) + math.prod(2 * taps for taps in geometry.taps)
    rounding = 16 * _EPSILON * size * response_size**2
    return scale * math.sqrt(_largest_eigenvalue(_autocorrelation(kernel), grid or (1,)) + rounding)


def _autocorrelation(kernel: Tensor) -> Tensor:
    """Return the lags whose transform is the response's Gram matrix, with lag zero in the middle."""
    axes, lags = tuple(range(kernel.ndim - 3)), [2 * taps - 1 for taps in kernel.shape[:-3]]
    if math.prod(lags) == 1:
        return kernel @ kernel.mT
    response = torch.fft.rfftn(kernel, lags, axes).contiguous()
    return torch.fft.fftshift(torch.fft.irfftn(response @ response.mH, lags, axes), axes).contiguous()


def _grid_size(axis: Axis) -> int:
    """Return how many frequencies differ. Taps lie ``spacing`` output positions apart."""
    positions = -(-axis.length // axis.stride)
    spacing = axis.dilation // math.gcd(axis.stride, axis.dilation)
    return positions // math.gcd(positions, spacing)


def _largest_eigenvalue(lags: Tensor, grid: tuple[int, ...]) -> float:
    """Bound the eigenvalues of the response's Gram matrix ``G`` on the grid, visiting few of a large one.

    For a unit ``u``, ``uᴴ·G·u`` is a trigonometric polynomial. By Bernstein's inequality, at a phase ``θ``
    from its maximum it has fallen by at most ``θ²/4`` of its range. So coarse cells bound all frequencies,
    and only those near the top need splitting. An orthogonal layer has no range, and needs no splitting.
    """
    degrees = torch.tensor(lags.shape[:-3], device="cpu") // 2
    coarse = (4 * degrees).clamp(min=1)
    grid_count, cells = math.prod(grid) / 2, distinct_frequencies(tuple(coarse.tolist()))[0]
    if grid_count <= _CHOLESKY_GAIN * len(cells):
        return _largest_on_grid(lags, grid)
    lowest, values = _eigenvalue_range(lags, cells)
    best, spent = values.max().item(), len(cells)
    # Sampling at four points for each degree misses at most a factor √2 of the amplitude on each axis.
    middle, amplitude = (best + lowest) / 2, (best - lowest) / 2 * math.sqrt(2) ** int((degrees > 0).sum())
    lower, upper = max(0.0, middle - amplitude), middle + amplitude
    half_width = (degrees > 0) / (2 * coarse.double())
    most = max(_FEWEST_FREQUENCIES, _WORK / (lags.shape[-3] * (lags.shape[-2] + 16) ** 3))
    while True:
        fall = (upper - lower) * (2 * math.pi * (degrees * half_width).sum().item()) ** 2 / 4
        upper = min(upper, values.max().item() + fall)
        if upper <= best * (1 + _TOLERANCE):
            return upper
        half_width = half_width / 2
        cells = _split(cells[values >= best - fall], half_width)
        spent += len(cells)
        if grid_count <= _CHOLESKY_GAIN * min(spent, most):
            return _largest_on_grid(lags, grid)
        if spent > most:
            return upper
        values = _eigenvalue_range(lags, cells)[1]
        best = max(best, values.max().item())


def _split(cells: Tensor, offsets: Tensor) -> Tensor:
    """Halve each cell along every axis that has an offset, and return the new centres."""
    for offset in offsets.diag()[offsets > 0]:
        cells = torch.cat([cells - offset, cells + offset])
    return cells


def _largest_on_grid(lags: Tensor, grid: tuple[int, ...]) -> float:
    """Find eigenvalues only where ``best·I − G`` has no Cholesky factor. In a shuffled order that is rare."""
    frequencies, best = distinct_frequencies(grid)[0], 0.0
    order = torch.randperm(len(frequencies), generator=torch.Generator(), device="cpu")
    size = lags.shape[-1]
    for grams in _grams(lags, frequencies[order]):
        grams, count = grams.flatten(0, 1), 1
        while len(grams):
            if best:
                shifted = -grams
                shifted.diagonal(dim1=1, dim2=2).add_(best)
                grams = grams[torch.linalg.cholesky_ex(shifted).info != 0]
            if len(grams):  # Each new best rules out most of the rest. Ties do not, so the count grows.
                best = max(best, torch.linalg.eigvalsh(grams[:count]).max().item())
            grams, count = grams[count:], 4 * count
    # A factorisation that succeeds is exact for a matrix within about size²·ε of this one.
    return best * (1 + 4 * _EPSILON * size**2)


def _eigenvalue_range(lags: Tensor, frequencies: Tensor) -> tuple[float, Tensor]:
    """Return the least eigenvalue of the response's Gram matrices, and the largest at each frequency."""
    values = torch.cat([torch.linalg.eigvalsh(grams)[..., [0, -1]] for grams in _grams(lags, frequencies)])
    return values.min().item(), values.amax((1, 2))


def _grams(lags: Tensor, frequencies: Tensor) -> Iterator[Tensor]:
    """Yield the Gram matrices ``(frequencies, groups, rows, rows)``, a few frequencies at a time."""
    flat = lags.view(lags.shape[:-3].numel(), -1)
    if len(flat) == 1:
        yield flat.view(1, *lags.shape[-3:])
        return
    for band in frequencies.split(max(1, _BAND_ENTRIES // max(flat.shape))):
        rows = dft_rows(band, tuple(lags.shape[:-3]))
        rows = rows / rows[:, len(flat) // 2, None]
        yield torch.complex(*(torch.cat([rows.real, rows.imag]) @ flat).chunk(2)).view(-1, *lags.shape[-3:])
