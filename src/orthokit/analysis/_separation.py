"""How far apart the classes lie in a feature space."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from orthokit._core.errors import InputError
from orthokit._core.hardware import to_float64


@dataclass(frozen=True)
class Separation:
    """Three views of the distance between class centroids."""

    centroid_distance: float
    """The sum over pairs of classes, as in the Sup-Walsh paper. It doubles when the features double."""
    between_share: float
    """The fraction of the variance that lies between classes, from 0 to 1. It ignores scale and shift."""
    centroid_cosine: float
    """The mean absolute cosine between centroids: 0 when all are at right angles."""


@torch.no_grad()
def class_separation(features: Tensor, labels: Tensor) -> Separation:
    """Measure ``(samples, ...)`` features against their integer labels.

    >>> found = class_separation(torch.tensor([[3.0, 0], [3, 0], [0, 4]]), torch.tensor([0, 0, 1]))
    >>> found.centroid_distance, round(found.between_share, 6), found.centroid_cosine
    (5.0, 1.0, 0.0)
    """
    features = to_float64(features)
    _, index, counts = labels.to(features.device).unique(return_inverse=True, return_counts=True)
    if len(counts) < 2 or labels.shape != features.shape[:1]:
        raise InputError("Class separation needs one label for each sample, and at least two classes.")
    features = features.reshape(len(features), -1)
    if not features.isfinite().all():
        raise InputError("The features hold NaN or infinity. Check the model's weights and inputs.")
    centroids = features.new_zeros(len(counts), features.shape[1]).index_add_(0, index, features)
    centroids /= counts[:, None]
    between = counts.double() @ (centroids - features.mean(0)).square().sum(1) / len(features)
    total = features.var(0, correction=0).sum()
    cosines = 1 - torch.pdist(normalize(centroids)).square() / 2
    return Separation(
        centroid_distance=torch.pdist(centroids).sum().item(),
        between_share=(between / total).item() if total > 0 else 0.0,
        centroid_cosine=round(cosines.abs().mean().item(), 12),
    )
