"""Penalties on a kernel read as a plain matrix ``W``, whose smaller Gram matrix is ``G``.

Each takes ``(batch, rows, columns)`` with ``rows <= columns``, and returns each matrix's value and gradient.
They look for one extreme entry or direction, which bfloat16 would misplace.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from orthokit.penalties._kind import matrix_penalty

_POWER_STEPS = 30


@matrix_penalty(default_strength=1e-3)
def coherence(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The largest entry of ``|G − I|``."""
    residual = _residual(matrices)
    entries = residual.flatten(1)
    largest, index = entries.abs().max(1, keepdim=True)
    gradient = torch.zeros_like(entries).scatter_(1, index, entries.gather(1, index).sign()).view_as(residual)
    return largest[:, 0], (gradient + gradient.mT) @ matrices


@matrix_penalty(default_strength=1e-3)
def srip(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The squared spectral norm of ``G − I``."""
    residual = _residual(matrices)
    vector = _leading_vector(residual)
    image = residual @ vector
    return image.square().sum((1, 2)), 2 * (image @ (vector.mT @ matrices) + vector @ (image.mT @ matrices))


@matrix_penalty(default_strength=1e-3)
def spectral(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Half of the square of the largest singular value of ``W``."""
    vector = _leading_vector(matrices @ matrices.mT)
    image = vector.mT @ matrices
    return image.square().sum((1, 2)) / 2, vector @ image


def _residual(matrices: Tensor) -> Tensor:
    gram = matrices @ matrices.mT
    gram.diagonal(dim1=1, dim2=2).sub_(1)
    return gram


def _leading_vector(symmetric: Tensor) -> Tensor:
    """Estimate the eigenvector of the largest absolute eigenvalue by power steps.

    Starting from the longest column needs neither stored state nor a random draw.
    """
    longest = symmetric.square().sum(1, keepdim=True).argmax(2, keepdim=True)
    vector = symmetric.take_along_dim(longest, 2)
    for _ in range(_POWER_STEPS):
        vector = symmetric @ normalize(vector, dim=1)
    return normalize(vector, dim=1)
