"""The Fréchet distance between two sets of features."""

import torch
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit._core.hardware import to_float64


@torch.no_grad()
def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return ``‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2·(Σ₁·Σ₂)^½)`` for two sets of ``(samples, width)`` features.

    It is FID only if the features are those of the standard Inception weights.

    >>> points = torch.tensor([[-1.0], [0], [1]])
    >>> round(frechet_distance(points, 3 * points + 1), 6)
    5.0
    """
    sets = to_float64(first), to_float64(second)
    if not all(
        x.ndim == 2 and len(x) > 1 and x.shape[1] == first.shape[-1] and x.isfinite().all() for x in sets
    ):
        raise InputError(
            "The Fréchet distance needs finite features of one width, and two samples in each set. "
            f"These are {list(first.shape)} and {list(second.shape)}."
        )
    # With Σ = RᵀR, the trace of the root is the nuclear norm of R₁·R₂ᵀ, even where Σ is singular.
    one, other = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, "r").R for x in sets)
    spread = one.square().sum() + other.square().sum() - 2 * torch.linalg.svdvals(one @ other.T).sum()
    return max(0.0, ((sets[0].mean(0) - sets[1].mean(0)).square().sum() + spread).item())
