"""How well features find other samples of the same class."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from orthokit._core.errors import InputError


@dataclass(frozen=True)
class Retrieval:
    """Two views of whether classes lie together."""

    top: dict[int, float]
    """For each k, recall@k: the fraction of samples with one of their class among their k nearest others."""
    nmi: float
    """The normalised mutual information between the classes and as many k-means clusters."""


@torch.no_grad()
def retrieval(features: Tensor, labels: Tensor, ks: Sequence[int] = (1, 5), *, seed: int = 0) -> Retrieval:
    """Search ``(samples, ...)`` features by cosine. A sample alone in its class is searched for by none.

    >>> found = retrieval(torch.tensor([[1.0, 0], [9, 1], [0, 1], [1, 9]]), torch.tensor([0, 0, 1, 1]), [1])
    >>> found.top, found.nmi
    ({1: 1.0}, 1.0)
    """
    from sklearn.cluster import KMeans
    from sklearn.metrics import normalized_mutual_info_score

    _, index, counts = labels.cpu().unique(return_inverse=True, return_counts=True)
    if labels.shape != features.shape[:1] or not (counts > 1).any() or min(ks) < 1:
        raise InputError(
            "Retrieval needs a label for each sample, a class with two samples, and k of 1 or more."
        )
    if not features.isfinite().all():
        raise InputError("The features hold NaN or infinity. Check the model's weights and inputs.")
    units, hits = normalize(features.flatten(1).float()), []
    size = max(1, 2**24 // len(units))
    for start in range(0, len(units), size):
        similarity = units[start : start + size] @ units.T
        similarity.diagonal(start).fill_(-torch.inf)
        nearest = similarity.topk(min(max(ks), len(units) - 1)).indices.cpu()
        hits.append(index[nearest] == index[start : start + size, None])
    found = torch.cat(hits)[counts[index] > 1]
    clusters = KMeans(len(counts), random_state=seed).fit_predict(units.cpu().numpy())
    top = {k: found[:, :k].any(1).double().mean().item() for k in ks}
    return Retrieval(top, float(normalized_mutual_info_score(index, clusters)))
