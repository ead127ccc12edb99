"""The frequency response of a layer: a small matrix at each frequency."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from orthokit.operators._geometry import Geometry


def to_taps(weight: Tensor, geometry: Geometry) -> Tensor:
    """Return the stride-1 kernel ``(*taps, groups, outputs, columns)`` of the same operator.

    Its transform over the leading axes is the frequency response. It is a view where one is possible.

    >>> to_taps(torch.tensor([[[1.0, 2, 3]]]), Geometry(1, 1, 1, (3,), (2,))).tolist()
    [[[[1.0, 2.0]]], [[[3.0, 0.0]]]]
    """
    missing = [full - size for full, size in zip(_padded_kernel(geometry), geometry.kernel, strict=True)]
    if any(missing):
        weight = pad(weight, [side for count in reversed(missing) for side in (0, count)])
    return weight.reshape(_split_shape(geometry)).permute(_order(geometry)).flatten(len(missing) + 2)


def from_taps(taps: Tensor, geometry: Geometry) -> Tensor:
    """Return the weight that :func:`to_taps` maps to ``taps``, dropping entries outside the kernel."""
    sizes, order = _split_shape(geometry), _order(geometry)
    split = taps.reshape([sizes[axis] for axis in order]).movedim(tuple(range(len(order))), order)
    weight = split.reshape(-1, geometry.inputs, *_padded_kernel(geometry))
    return weight[tuple(map(slice, (*weight.shape[:2], *geometry.kernel)))]


def _padded_kernel(geometry: Geometry) -> list[int]:
    """Return the kernel's size once every tap has every phase."""
    return [taps * phases for taps, phases in zip(geometry.taps, geometry.phases, strict=True)]


def _split_shape(geometry: Geometry) -> list[int]:
    """Return the padded weight's shape as ``(groups, outputs, inputs, tap, phase, tap, phase, ...)``."""
    axes = zip(geometry.taps, geometry.phases, strict=True)
    return [*geometry[:3], *(size for axis in axes for size in axis)]


def _order(geometry: Geometry) -> list[int]:
    """Return how taps arrange the axes of the split shape."""
    end = 3 + 2 * len(geometry.kernel)
    taps, phases = range(3, end, 2), range(4, end, 2)
    # Columns may come in any order. A single tap needs no copy; otherwise a long last axis copies fastest.
    return [*taps, 0, 1, 2, *phases] if math.prod(geometry.taps) == 1 else [*taps, 0, 1, *phases, 2]


def half_spectrum(taps: tuple[int, ...], start: int, stop: int) -> Tensor:
    """Return rows ``start:stop`` of the DFT matrix from ``taps`` to a grid of ``2 * taps - 1`` points.

    That grid is just large enough that the kernel's autocorrelation does not wrap. Row 0 is
    frequency zero. The rows up to half of the grid's size hold one of each conjugate pair.
    """
    with torch.device("cpu"):
        grid = torch.tensor([2 * size - 1 for size in taps])
        size = math.prod(grid.tolist())
        # On a grid centred on zero and read in order, the second half mirrors the first.
        frequency = _points(tuple(grid.tolist()))[size // 2 :][start:stop]
        return dft_rows((frequency - grid // 2).double() / grid, taps)


def dft_rows(frequencies: Tensor, taps: tuple[int, ...]) -> Tensor:
    """Return the DFT matrix from ``taps`` to ``(count, axes)`` frequencies, given in turns for each tap."""
    return torch.exp(-2j * math.pi * (frequencies @ _points(taps).T.double()))


def distinct_frequencies(grid: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return one of each conjugate pair of a periodic grid's frequencies, and for how many each stands.

    >>> [part.tolist() for part in distinct_frequencies((4,))]
    [[[0.0], [0.25], [0.5]], [1, 2, 1]]
    """
    with torch.device("cpu"):
        index = torch.arange(math.prod(grid))
        mirror = (
            index.view(grid)
            .flip(list(range(len(grid))))
            .roll([1] * len(grid), list(range(len(grid))))
            .flatten()
        )
        kept = index[index <= mirror]
        return _points(grid)[kept].double() / torch.tensor(grid), 1 + (kept < mirror[kept]).long()


def _points(shape: tuple[int, ...]) -> Tensor:
    """Return every index into this shape, in order. ``torch.unravel_index`` would first import SymPy."""
    return torch.cartesian_prod(*(torch.arange(size, device="cpu") for size in shape)).view(-1, len(shape))
