"""How well a codebook separates its classes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize


@dataclass(frozen=True)
class Quality:
    """The worst pair of codes in a codebook."""

    largest_cosine: float
    largest_absolute_cosine: float
    welch_bound: float
    """No codebook of this shape has a smaller ``largest_absolute_cosine``."""
    smallest_distance: float
    """Euclidean, between codes of norm ``sqrt(length)``."""
    codes_checked: int
    """How many codes were compared with all the others."""

    def __str__(self) -> str:
        return (
            f"largest cosine           {self.largest_cosine:.4f}\n"
            f"largest absolute cosine  {self.largest_absolute_cosine:.4f}\n"
            f"its Welch bound          {self.welch_bound:.4f}\n"
            f"smallest distance        {self.smallest_distance:.4f}\n"
            f"codes checked            {self.codes_checked:,}"
        )


def quality(codes: Tensor, *, sample: int | None = None) -> Quality:
    """Measure a codebook over all pairs, or over ``sample`` evenly spaced codes against all the others.

    >>> quality(torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1]])).largest_cosine
    0.0
    """
    count, length = codes.shape
    unit = normalize(codes.float())
    checked = torch.arange(0, count, math.ceil(count / (sample or count)))
    largest, smallest = -1.0, 1.0
    for rows in checked.split(max(1, 2**22 // count)):
        cosines = unit[rows] @ unit.T
        smallest = min(smallest, float(cosines.min()))
        cosines[torch.arange(len(rows)), rows] = -1
        largest = max(largest, float(cosines.max()))
    return Quality(
        largest_cosine=largest,
        largest_absolute_cosine=max(largest, -smallest),
        welch_bound=math.sqrt(max(0, count - length) / (length * (count - 1))),
        smallest_distance=math.sqrt(2 * length * max(0, 1 - largest)),
        codes_checked=len(checked),
    )
