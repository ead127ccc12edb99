"""Real-valued codes, for the counts and lengths that no ±1 family serves."""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from orthokit._core.errors import InputError
from orthokit.codes._limits import check_size

LARGEST_OPTIMISED_FRAME = 4096


def simplex(count: int) -> Tensor:
    """Return ``count`` codes of length ``count - 1`` and norm ``sqrt(count - 1)``, as far apart as can be.

    Every pair has cosine ``-1 / (count - 1)``.

    >>> simplex(2).round().tolist()
    [[1.0], [-1.0]]
    """
    if count < 2:
        raise InputError(f"A simplex has at least 2 codes, not {count}.")
    check_size(count, count - 1)
    # Helmert's contrasts, an orthonormal basis of the vectors that sum to zero. SciPy's are slow to import.
    row, column = torch.arange(count)[:, None], torch.arange(1, count)
    contrasts = (row < column).float() - (row == column) * column
    return contrasts * (count / (column * (column + 1))).sqrt()


def orthonormal_rows(count: int, length: int, generator: torch.Generator) -> Tensor:
    """Return ``count`` random orthonormal vectors of this length."""
    return torch.linalg.qr(torch.randn(length, count, generator=generator)).Q.T


def embed(codes: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Rotate codes into a longer space, keeping every angle, and scale them to norm ``sqrt(length)``."""
    short = codes.shape[1]
    if short == length:
        return codes
    return codes @ (orthonormal_rows(short, length, generator) * math.sqrt(length / short))


@functools.lru_cache(maxsize=1)
def frame(count: int, length: int) -> Tensor:
    """Return random codes pushed apart from their nearest neighbours. Very large sets stay random."""
    codes = normalize(torch.randn(count, length, generator=torch.Generator().manual_seed(0)))
    steps = 60 if count <= LARGEST_OPTIMISED_FRAME else 0
    velocity = torch.zeros_like(codes)
    for step in range(steps):
        done = step / steps
        cosines = (codes @ codes.T).fill_diagonal_(-1)
        nearest = cosines.amax(1, keepdim=True)
        # Attend to ever fewer neighbours, and move by a shrinking fraction of the gap to the nearest.
        gap = (1 - nearest).clamp_min(1e-6)
        scores = cosines.sub_(nearest).mul_((10 + 90 * done) / gap).clamp_min_(-30)
        push = scores.softmax(1) @ codes
        push -= codes * (push * codes).sum(1, keepdim=True)
        velocity = 0.7 * velocity + normalize(push) * gap.sqrt() * 0.1 * (1 - done) ** 2
        codes = normalize(codes - velocity)
    return codes * math.sqrt(length)
