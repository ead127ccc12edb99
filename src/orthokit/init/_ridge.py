"""Ridge regression from streamed features to class indicators, tuned by exact leave-one-out error."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from orthokit._core.errors import InputError
from orthokit._core.hardware import float64_device

# The fit is to all samples, and the leave-one-out error is averaged over the first this many.
_HELD_OUT = 5000
# The weakest regulariser, as a fraction of the largest eigenvalue, that each type resolves well.
_WEAKEST_FLOAT64, _WEAKEST_FLOAT32 = 1e-9, 1e-2
_BLOCK_ROWS, _BLOCK_COLUMNS = 2048, 384


class Ridge:
    """Minimises ``Σ weight[label]·‖W·x + b − one_hot(label)‖² + alpha·‖W‖²``, in bounded memory.

    ``alpha`` is from ``min_alpha`` to 1 times the largest eigenvalue of the features' scatter matrix.
    """

    def __init__(self, class_weights: Tensor, min_alpha: float = 0.0) -> None:
        self.class_weights, self.min_alpha = class_weights, max(min_alpha, _WEAKEST_FLOAT64)
        self.dtype = torch.float32 if min_alpha >= _WEAKEST_FLOAT32 else torch.float64
        self.count = 0
        self.pending: list[tuple[Tensor, Tensor]] = []
        self.gram: Tensor | None = None

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Take ``(samples, width)`` features."""
        device, width = float64_device(features.device), features.shape[1]
        features, labels = features.to(device).to(self.dtype), labels.to(device)
        if not self.count:
            # Sums of squares about a point near the mean do not cancel.
            self.origin = features.mean(0)
            self.class_weights = self.class_weights.to(features)
            self.class_sums = features.new_zeros(len(self.class_weights), width)
            self.class_counts = labels.new_zeros(len(self.class_weights))
        features = features - self.origin
        self.count += len(labels)
        self.class_sums.index_add_(0, labels, features)
        self.class_counts += labels.bincount(minlength=len(self.class_counts))
        self.pending.append((features, labels))
        limit = max(width, _HELD_OUT) if self.gram is None else _BLOCK_ROWS
        if sum(len(labels) for _, labels in self.pending) > limit:
            self._accumulate()

    def solve(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias with the lowest leave-one-out error, and keep their ``alpha``."""
        if not self.class_sums.isfinite().all():
            raise InputError("The classifier's input holds NaN or infinity. Check the scale of the inputs.")
        masses = self.class_weights * self.class_counts
        mean, prior = self.class_weights @ self.class_sums / masses.sum(), masses / masses.sum()
        if self.count > len(mean) and self.pending:
            self._accumulate()
        features, labels = self._take_pending() if self.gram is None else self.held_out
        roots = self.class_weights[labels, None].sqrt()
        features, targets = (features - mean).mul_(roots), (one_hot(labels, len(prior)) - prior) * roots
        # In the basis of principal axes, every alpha's fit is a diagonal scaling.
        if self.gram is None:  # With fewer samples than features, the samples' Gram matrix is the smaller.
            values, vectors = _eigenpairs(_add_gram_(features.new_zeros(self.count, self.count), features.T))
            components = vectors * values.sqrt()
            moments = components.T @ targets
        else:
            values, vectors = _eigenpairs(self.gram.addr(mean, mean * masses.sum(), alpha=-1))
            components = features @ vectors
            moments = vectors.T @ (self.class_weights[:, None] * self.class_sums - masses[:, None] * mean).T
        squares, intercept_leverage = components.square(), roots[:, 0].square() / masses.sum()
        # The first samples may hold the classes in other proportions than the whole.
        importance = (self.class_counts / labels.bincount(minlength=len(prior)))[labels]

        @functools.cache
        def leave_one_out_error(log_alpha: float) -> float:
            inverse = 1 / (values + 10**log_alpha * values[-1])
            residuals = targets - components @ (inverse[:, None] * moments)
            leverage = intercept_leverage + squares @ inverse
            return (importance * residuals.square().sum(1) / (1 - leverage).square()).sum().item()

        self.alpha = 10 ** _minimise(leave_one_out_error, math.log10(self.min_alpha)) * values[-1].item()
        if self.gram is None:
            weight = (vectors @ (vectors.T @ targets / (values + self.alpha)[:, None])).T @ features
        else:
            weight = (vectors @ (moments / (values + self.alpha)[:, None])).T
        return weight, prior - weight @ (mean + self.origin)

    def _take_pending(self) -> tuple[Tensor, Tensor]:
        features, labels = map(torch.cat, zip(*self.pending, strict=True))
        self.pending = []
        return features, labels

    def _accumulate(self) -> None:
        features, labels = self._take_pending()
        if self.gram is None:
            self.held_out = features[:_HELD_OUT], labels[:_HELD_OUT]
            self.gram = features.new_zeros(features.shape[1], features.shape[1])
        _add_gram_(self.gram, features * self.class_weights[labels, None].sqrt())


def _add_gram_(gram: Tensor, rows: Tensor) -> Tensor:
    """Add ``rowsᵀ·rows`` to the lower triangle, which is all that ``eigh`` reads, for half of the work."""
    for start in range(0, len(gram), _BLOCK_COLUMNS):
        stop = start + _BLOCK_COLUMNS
        gram[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
    return gram


def _eigenpairs(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues in ascending order and their vectors, without those that are only rounding."""
    values, vectors = torch.linalg.eigh(gram)
    if not values[-1] > 0:
        raise InputError("The classifier's input is the same for every sample, so it cannot be fitted.")
    first = int((values <= 1e-13 * values[-1]).sum())
    return values[first:], vectors[:, first:]


def _minimise(error: Callable[[float], float], lowest: float) -> float:
    """Search from ``lowest`` to 0. The error may have several minima, so a grid comes before the refining."""
    best = min((max(lowest, -float(step)) for step in range(math.ceil(-lowest) + 1)), key=error)
    for step in (1 / 2, 1 / 4, 1 / 8):
        best = min(best, max(lowest, best - step), min(0.0, best + step), key=error)
    return best
