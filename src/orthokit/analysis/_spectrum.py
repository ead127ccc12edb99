"""All the singular values of a layer."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from orthokit._core.hardware import at_least_float32
from orthokit._core.isolation import global_state_lock
from orthokit.operators import Action, Size, check_memory, dft_rows, distinct_frequencies, to_taps

Array = NDArray[Any]

_EPSILON = np.finfo(float).eps
# A Gram matrix squares the condition number. Past this ratio its roots keep fewer than five digits.
_GRAM_RATIO = 1e-10
_BAND_ENTRIES = 2**17


@torch.no_grad()
def singular_values(layer: nn.Module, input_size: Size = (), *, exact: bool = False) -> Tensor:
    """Return every singular value of a Linear, Conv or ConvTranspose layer, in descending order.

    The input is periodic, and ``input_size``, its spatial size, is rounded up to a multiple of the stride.
    With ``exact``, the layer's own padding is used instead, through its dense matrix. The work is done in
    float64, and a value below that precision, about 1e-14 of the largest, is returned as 0.

    >>> layer = nn.Conv1d(1, 1, 2)
    >>> layer.weight.data = torch.tensor([[[1.0, -1]]])
    >>> singular_values(layer, 6).square().round().tolist()
    [4.0, 3.0, 3.0, 1.0, 1.0, 0.0]

    Sedghi, Gupta and Long, "The Singular Values of Convolutional Layers", ICLR 2019, have the unstrided case.
    """
    action = Action(layer, input_size)
    if exact:
        values = torch.from_numpy(
            _response_values(action.matrix(torch.float64).cpu().numpy()[None, None], (1,))[0][0]
        )
    else:
        values, zeros = periodic_values(action)
        values = pad(values, (0, zeros))
    return values.to(action.weight.device, at_least_float32(action.weight.dtype))


def periodic_values(action: Action) -> tuple[Tensor, int]:
    """Return the singular values that the layer's shape allows, and how many more are zero by its shape."""
    layer, geometry = action.layer, action.geometry
    strides, dilations = (layer.stride, layer.dilation) if action.size else ((), ())
    positions = [
        size if layer.transposed else -(-size // stride)
        for size, stride in zip(action.size, strides, strict=True)
    ]
    count = (
        geometry.groups * min(geometry.outputs, geometry.inputs * math.prod(strides)) * math.prod(positions)
    )
    check_memory(24 * count, f"The {count:,} singular values of this layer")
    # Taps lie dilation / gcd(stride, dilation) output positions apart, so some frequencies look alike.
    grid = tuple(
        1 if taps == 1 else size // math.gcd(size, dilation // math.gcd(stride, dilation))
        for size, stride, dilation, taps in zip(positions, strides, dilations, geometry.taps, strict=True)
    )
    kernel = to_taps(action.weight.cpu().double(), geometry).numpy()
    values, repeats = _response_values(kernel if grid else kernel[None], grid or (1,))
    values = np.sort(values.repeat(repeats, 0), None)[::-1].repeat(math.prod(positions) // math.prod(grid))
    return torch.from_numpy(values), count - len(values)


def _response_values(kernel: Array, grid: tuple[int, ...]) -> tuple[Array, Array]:
    """Return a row of singular values for each distinct frequency, and how many frequencies it stands for.

    ``kernel`` is ``(*taps, groups, rows, columns)``. The values are the roots of the eigenvalues of the
    response's Gram matrix, which is the transform of the kernel's autocorrelation.
    """
    scale = np.abs(kernel).max() or 1.0
    kernel = np.ascontiguousarray(kernel if kernel.shape[-2] <= kernel.shape[-1] else kernel.mT) / scale
    taps, (groups, rows, columns) = kernel.shape[:-3], kernel.shape[-3:]
    lags, (frequencies, repeats) = _autocorrelation(kernel), distinct_frequencies(grid)
    centre = np.array(taps) - 1
    typical = lags[tuple(centre)].max()

    def transform(coefficients: Array, band: Tensor, origin: Any) -> Array:
        if math.prod(grid) == 1:
            return coefficients.sum(tuple(range(len(taps))))
        factors = (
            dft_rows(band, coefficients.shape[:-3]).numpy()
            * np.exp(2j * np.pi * band.numpy() @ origin)[:, None]
        )
        flat = coefficients.reshape(factors.shape[1], -1)
        result = np.empty((len(band), flat.shape[1]), complex)
        result.real, result.imag = np.split(np.concatenate([factors.real, factors.imag]) @ flat, 2)
        return result.reshape(-1, *coefficients.shape[-2:])

    def band_values(band: Tensor) -> Array:
        # The transpose has the same eigenvalues, and lies in memory as LAPACK reads it.
        squares = np.linalg.eigvalsh(transform(lags, band, centre).mT)[:, ::-1]
        values = np.sqrt(squares.clip(0))
        if (coarse := squares[:, -1] <= _GRAM_RATIO * squares[:, 0].clip(typical)).any():
            values[coarse] = np.linalg.svdvals(transform(kernel, band, centre)[coarse])
        return values.reshape(len(band), -1)

    width = min(
        max(4, _BAND_ENTRIES // (groups * rows * columns)), -(-len(frequencies) // torch.get_num_threads())
    )
    values = np.concatenate(_side_by_side(band_values, frequencies.split(max(1, width))))
    values[values < _EPSILON * max(columns, math.prod(taps)) * values.max()] = 0
    return scale * values, repeats.numpy()


def _autocorrelation(kernel: Array) -> Array:
    """Return ``Σ K[t + lag]·K[t]ᵀ`` for every lag, with lag zero at the centre."""
    taps, (groups, rows, _) = kernel.shape[:-3], kernel.shape[-3:]
    shape = (*(2 * size - 1 for size in taps), groups, rows, rows)
    check_memory(8 * math.prod(shape), "This kernel's autocorrelation")
    lags = np.zeros(shape)
    for tap in np.ndindex(taps):
        lags[tuple(slice(size - 1 - t, 2 * size - 1 - t) for size, t in zip(taps, tap, strict=True))] += (
            kernel @ kernel[tap].mT
        )
    return lags


def _side_by_side(work: Callable[[Tensor], Array], bands: tuple[Tensor, ...]) -> list[Array]:
    """LAPACK gains little from threads on matrices this small, so each core takes its own."""
    if len(bands) == 1:
        return [work(bands[0])]
    with (
        global_state_lock(),
        _thread_pools().limit(limits=1, user_api="blas"),
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
    ):
        return list(pool.map(work, bands))


@functools.cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
