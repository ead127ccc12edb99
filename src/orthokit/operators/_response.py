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
    axes = list(zip(geometry.taps, geometry.phases, strict=True))
    missing = [taps * phases - size for (taps, phases), size in zip(axes, geometry.kernel, strict=True)]
    if any(missing):
        weight = pad(weight, [side for count in reversed(missing) for side in (0, count)])
    split = weight.reshape(*geometry[:3], *(size for axis in axes for size in axis))
    return split.permute(_order(geometry)).flatten(len(axes) + 2)


def from_taps(taps: Tensor, geometry: Geometry) -> Tensor:
    """Return the weight that :func:`to_taps` maps to ``taps``, dropping entries outside the kernel."""
    sizes = [
        *geometry[:3],
        *(size for axis in zip(geometry.taps, geometry.phases, strict=True) for size in axis),
    ]
    order = _order(geometry)
    split = taps.reshape([sizes[axis] for axis in order]).movedim(tuple(range(len(order))), order)
    padded = [taps * phases for taps, phases in zip(geometry.taps, geometry.phases, strict=True)]
    weight = split.reshape(-1, geometry.inputs, *padded)
    return weight[tuple(map(slice, (*weight.shape[:2], *geometry.kernel)))]


def _order(geometry: Geometry) -> list[int]:
    """Return how taps arrange the axes ``(groups, outputs, inputs, tap, phase, tap, phase, ...)``."""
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
        frequency = torch.stack(torch.unravel_index(torch.arange(start, stop) + size // 2, grid.tolist()), 1)
        position = torch.stack(torch.unravel_index(torch.arange(math.prod(taps)), taps))
        turns = ((frequency - grid // 2).double() / grid) @ position.double()
        return torch.exp(-2j * math.pi * turns)
