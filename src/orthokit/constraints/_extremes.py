"""The smallest and largest singular values of kernels."""

import math

import torch
from torch import Tensor

from orthokit._core.hardware import float64_device
from orthokit.operators import dft_rows, distinct_frequencies

_BAND_ENTRIES = 2**20
_DENSITY = 6


def squared_extremes(kernels: Tensor, taps: tuple[int, ...], density: int) -> Tensor:
    """Return each matrix's least and greatest ``σ²``, at ``density`` frequencies for each lag of an axis."""
    kernels = kernels.to(float64_device(kernels.device))  # MPS has no eigenvalues either.
    if len(kernels) == 1:
        return torch.linalg.eigvalsh(kernels[0] @ kernels[0].mT)[:, [0, -1]]
    frequencies = distinct_frequencies(tuple(density * (size - 1) + 1 for size in taps))[0]
    flat, parts = kernels.flatten(1), []
    for band in frequencies.split(max(1, _BAND_ENTRIES // max(flat.shape))):
        rows = dft_rows(band, taps)
        response = torch.complex(rows.real.to(flat) @ flat, rows.imag.to(flat) @ flat)
        response = response.view(-1, *kernels.shape[1:])
        parts.append(torch.linalg.eigvalsh(response @ response.mH)[..., [0, -1]])
    values = torch.cat(parts)
    return torch.stack([values.amin((0, 2)), values.amax((0, 2))], 1)


def deviation_bound(kernels: Tensor, taps: tuple[int, ...]) -> float:
    """Return a bound on ``|σ² − 1|`` at every frequency, and so for every size of periodic input.

    A trigonometric polynomial of degree ``d`` is at most ``1/cos(π·d/n)`` times the largest of ``n`` evenly
    spaced samples.
    """
    sampled = (squared_extremes(kernels, taps, _DENSITY) - 1).abs().max().item()
    return sampled / math.cos(math.pi / _DENSITY) ** sum(size > 1 for size in taps)
