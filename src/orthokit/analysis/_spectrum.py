"""All the singular values of a layer."""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from orthokit.hardware import at_least_float32
from orthokit.operators import Action, Size, check_memory, dft_rows, distinct_frequencies, to_taps

_EPSILON = torch.finfo(torch.float64).eps
# A Gram matrix squares the condition number. Past this ratio its roots keep fewer than eight digits.
_GRAM_RATIO = 1e-7
_BAND_ENTRIES = 2**18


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
    if exact or not action.size:
        values = _matrix_values(
            action.matrix(torch.float64).cpu()[None] if exact else action.weight.cpu().double()[None]
        )[0]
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
    kernel = to_taps(action.weight.cpu().double(), geometry)
    frequencies, repeats = distinct_frequencies(grid or (1,))
    flat = kernel.reshape(math.prod(geometry.taps), -1)

    def band_values(band: Tensor) -> Tensor:
        rows = dft_rows(band, geometry.taps or (1,))
        response = flat if len(flat) == 1 else torch.complex(rows.real @ flat, rows.imag @ flat)
        return _matrix_values(response.view(-1, geometry.outputs, geometry.columns)).view(len(band), -1)

    # LAPACK takes a batch one matrix at a time, and keeps to one core on matrices this small.
    threads = torch.get_num_threads()
    width = max(1, min(_BAND_ENTRIES // flat.shape[1], -(-len(frequencies) // threads)))
    with ThreadPoolExecutor(threads) as pool:
        values = torch.cat(list(pool.map(band_values, frequencies.split(width))))
    values[values < _EPSILON * max(geometry.outputs, geometry.columns, len(flat)) * values.max()] = 0
    ordered, order = values.flatten().sort(descending=True)
    ordered = ordered.repeat_interleave(
        repeats[order // values.shape[1]] * (math.prod(positions) // math.prod(grid))
    )
    return ordered, count - len(ordered)


def _matrix_values(matrices: Tensor) -> Tensor:
    """Return each matrix's singular values: from its Gram matrix, or the slow way if that is too coarse."""
    matrices = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    squares = torch.linalg.eigvalsh(matrices @ matrices.mH).flip(1)
    values = squares.clamp_min(0).sqrt()
    if (coarse := ~(squares[:, -1] > _GRAM_RATIO * squares[:, 0])).any():
        exact = torch.linalg.svdvals(matrices[coarse])
        values[coarse] = exact * (exact > _EPSILON * matrices.shape[2] * exact[:, :1])
    return values
