"""The two moves that hold kernels near orthogonal. Both have fixed shapes and read no value back."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from orthokit.constraints._stack import Stack, squared_norms

_POWER_ITERATIONS = 2


class Distance(NamedTuple):
    """How far each matrix of a stack is from orthogonal, in terms of its singular values σ."""

    spread: Tensor
    """The root mean square of σ² − 1."""
    peak: Tensor
    """About the mean of σ² weighted by (σ² − 1)², which a few large values dominate."""


def bjorck_step_(stack: Stack, kernels: Tensor) -> Distance:
    """Move the kernels toward orthogonal, and return how far they were before.

    ``K − ∇E/8`` is Björck's iteration at every frequency, and diverges once a singular value passes √5.
    Polyak's step size ``2·E/‖∇E‖²`` is the same near orthogonal kernels, and far from them halves the
    largest values, so the smaller of the two is taken.
    """
    errors, gradients = stack.gradients(kernels)
    peak = squared_norms(gradients) / (16 * errors).clamp(min=torch.finfo(errors.dtype).tiny)
    kernels.addcmul_(gradients, peak.clamp(min=1).reciprocal_()[:, None, None], value=-1 / 8)
    return Distance((errors / kernels.shape[2]).sqrt_(), peak)


def shorten_update_(stack: Stack, kernels: Tensor, before: Tensor, max_norm: float) -> None:
    """Scale each matrix's change since ``before`` down to a spectral norm of about ``max_norm``."""
    update = torch.sub(kernels, before, out=before)
    kept = (max_norm / _estimated_norms(update, stack.taps)).clamp_(max=1)
    kernels.addcmul_(update, (kept - 1)[:, None, None])


def _estimated_norms(kernels: Tensor, taps: tuple[int, ...]) -> Tensor:
    """Find the flattened kernel's leading row direction, and return its largest gain at any frequency.

    Two power iterations are enough: an update has either a few dominant directions, as SGD's and Adam's
    do, or a flat spectrum, as Muon's does.
    """
    # The longest row cannot miss a dominant direction, and every rank and rerun agree on it.
    longest = torch.linalg.vector_norm(kernels, dim=3, keepdim=True).square_().sum(0).argmax(1, keepdim=True)
    right = kernels.gather(2, longest.expand(len(kernels), -1, 1, kernels.shape[3]))
    for _ in range(_POWER_ITERATIONS):
        right = normalize((right @ kernels.mT).sum(0), dim=2) @ kernels
    if len(kernels) > 1:
        grid = [2 * size - 1 for size in taps]
        right = torch.fft.rfftn(right.unflatten(0, taps), grid, tuple(range(len(taps)))).flatten(0, -4)
    return torch.linalg.vector_norm(right, dim=(2, 3)).amax(0)
