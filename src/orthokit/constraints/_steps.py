"""The two moves that hold kernels near orthogonal. Both have fixed shapes and read no value back."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from orthokit.constraints._stack import Stack, squared_norms
from orthokit.operators import half_spectrum

_POWER_ITERATIONS = 2
# With few taps, setting up an FFT costs more than a product.
_MOST_TAPS_BY_MATRIX = 49


class Distance(NamedTuple):
    """How far each matrix of a stack is from orthogonal, in terms of its singular values σ."""

    spread: Tensor
    """The root mean square of σ² − 1."""
    peak: Tensor
    """About the mean of σ² weighted by (σ² − 1)², which a few large values dominate."""


def bjorck_step_(stack: Stack, kernels: Tensor, *, use_bfloat16: bool = False) -> Distance:
    """Move the kernels toward orthogonal, and return how far they were before.

    ``K − ∇E/8`` is Björck's iteration at every frequency, and diverges once a singular value passes √5.
    Polyak's step size ``2·E/‖∇E‖²`` is the same near orthogonal kernels, and far from them halves the
    largest values, so the smaller of the two is taken.
    """
    errors, gradients = stack.gradients(kernels.bfloat16() if use_bfloat16 else kernels)
    gradients = gradients.to(kernels.dtype)
    # An error that is all rounding says nothing of the peak.
    errors = errors.clamp_(min=kernels.shape[2] * torch.finfo(errors.dtype).eps ** 2)
    peak = squared_norms(gradients).div_(errors).div_(16)
    kernels.addcmul_(gradients, peak.clamp(min=1).reciprocal_().view(-1, 1, 1), value=-1 / 8)
    return Distance((errors / kernels.shape[2]).sqrt_(), peak)


def shorten_update_(stack: Stack, kernels: Tensor, before: Tensor, max_norm: float) -> Tensor:
    """Scale each matrix's change down to a spectral norm of about ``max_norm``, and return the norms."""
    update = kernels.sub_(before)
    norms = _estimated_norms(update, stack.taps)
    # What is kept is added to the old kernel: taking the rest from a huge new one would leave only rounding.
    kept = (max_norm / norms).clamp_(max=1)
    torch.addcmul(before, update, kept.view(-1, 1, 1), out=kernels)
    return norms


def _estimated_norms(kernels: Tensor, taps: tuple[int, ...]) -> Tensor:
    """Find the flattened kernel's leading row direction, and return its largest gain at any frequency.

    Two power iterations are enough: an update has either a few dominant directions, as SGD's and Adam's
    do, or a flat spectrum, as Muon's does.
    """
    # The longest row cannot miss a dominant direction, and every rank and rerun agree on it.
    square, longest = torch.linalg.vector_norm(kernels, dim=3, keepdim=True).square_().sum(0).max(1, True)
    right = kernels.gather(2, longest.expand(len(kernels), -1, 1, kernels.shape[3]))
    scale = square.clamp_(min=1).rsqrt_()  # The norms of a huge update's products would overflow.
    transposed = kernels.mT
    for _ in range(_POWER_ITERATIONS):
        left = (right @ transposed).sum(0).mul_(scale)
        right = left.div_(torch.linalg.vector_norm(left, dim=2, keepdim=True).clamp_(min=1e-20)) @ kernels
    if 1 < len(right) <= _MOST_TAPS_BY_MATRIX:
        parts = _dft_matrix(taps, right.dtype, right.device) @ right.flatten(1)
        return torch.linalg.vector_norm(parts.view(-1, 2, *right.shape[1::2]), dim=(1, 3)).amax(0)
    if len(right) > 1:
        grid = [2 * size - 1 for size in taps]
        right = torch.fft.rfftn(right.unflatten(0, taps), grid, tuple(range(len(taps)))).flatten(0, -4)
    return torch.linalg.vector_norm(right, dim=(2, 3)).amax(0)


@functools.cache  # Never evicted: a CUDA graph may be reading the result.
def _dft_matrix(taps: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the real and imaginary row of each distinct frequency in turn."""
    rows = half_spectrum(taps, 0, math.prod(2 * size - 1 for size in taps))
    return torch.stack([rows.real, rows.imag], 1).flatten(0, 1).to(device, dtype)
