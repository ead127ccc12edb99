"""Temperature scaling (Guo et al. 2017)."""

import math

import torch
from torch import Tensor

_MOST_SCORES = 2**22
_LOG_RANGE = 5.0  # About the scores' own spread.


def fit_temperature(scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> float:
    """Return the temperature that minimises the negative log-likelihood of held-out ``scores / temperature``.

    As in Platt's method, the labels are smoothed by one imagined mistake, so that a model that makes none
    on a few images is not taken to be certain. ``weights`` has one weight for each image.
    """
    from scipy.optimize import minimize_scalar

    step = max(1, scores.numel() // _MOST_SCORES)
    weights = torch.ones(len(labels)) if weights is None else weights
    scores, labels, weights = scores[::step].cpu().double(), labels[::step].cpu(), weights[::step].cpu()
    if not len(labels) or not (spread := scores.std(1).mean().item()) > 0:
        return 1.0
    own = scores.gather(1, labels[:, None])[:, 0]
    target = torch.lerp(own, (scores.sum(1) - own) / (scores.shape[1] - 1), 1 / (len(labels) + 2))

    def loss(log_temperature: float) -> float:
        temperature = spread * math.exp(log_temperature)
        return (weights * ((scores / temperature).logsumexp(1) - target / temperature)).sum().item()

    best = minimize_scalar(loss, bounds=(-_LOG_RANGE, _LOG_RANGE), options={"xatol": 1e-4})
    return spread * math.exp(best.x)
