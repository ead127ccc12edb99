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
    tap_axes = tuple(range(3, split.ndim, 2))
    return split.movedim(tap_axes, tuple(range(len(axes)))).flatten(len(axes) + 2)


def from_taps(taps: Tensor, geometry: Geometry) -> Tensor:
    """Return the weight that :func:`to_taps` maps to ``taps``, dropping entries outside the kernel."""
    count = len(geometry.kernel)
    split = taps.unflatten(-1, (geometry.inputs, *geometry.phases))
    split = split.movedim(tuple(range(count)), tuple(range(3, split.ndim, 2)))
    padded = [taps * phases for taps, phases in zip(geometry.taps, geometry.phases, strict=True)]
    weight = split.reshape(-1, geometry.inputs, *padded)
    return weight[(..., *(slice(size) for size in geometry.kernel))]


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
