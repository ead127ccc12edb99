"""Ridge regression from streamed features to class indicators, with its own choice of regulariser."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from orthokit._core.errors import InputError


class Ridge:
    """Collects batches in memory that never exceeds the square of the number of features."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.waiting: list[tuple[Tensor, Tensor]] = []
        self.count = 0
        self.origin: Tensor | None = None
        self.gram: Tensor | None = None

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Take ``(samples, width)`` features."""
        features = features.float()
        if self.origin is None:
            # Sums of squares about a point near the mean do not cancel.
            self.origin = features.mean(0)
            self.class_sums = features.new_zeros(self.classes, features.shape[1], dtype=torch.float64)
            self.class_counts = self.class_sums.new_zeros(self.classes)
        features = features - self.origin
        self.count += len(labels)
        self.class_sums.index_add_(0, labels, features.double())
        self.class_counts += labels.bincount(minlength=self.classes)
        self.waiting.append((features, labels))
        if self.count > features.shape[1]:
            self._fold(self.waiting)
            self.waiting = []

    def _fold(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        for features, _ in batches:
            product = (features.T @ features).double()
            self.gram = product if self.gram is None else self.gram.add_(product)

    def solve(self, least: float = 0.0) -> tuple[Tensor, Tensor]:
        """Return the weight and bias that predict each class's indicator.

        The regulariser minimises generalised cross-validation, and is at least ``least`` times the
        largest eigenvalue.
        """
        assert self.origin is not None
        mean, prior = self.class_sums.sum(0) / self.count, self.class_counts / self.count
        if self.gram is not None:
            values, vectors = torch.linalg.eigh(self.gram - self.count * mean[:, None] * mean)
            loadings = vectors.T @ (self.class_sums - self.class_counts[:, None] * mean).T
            explained = loadings.square().sum(1) / values.clamp_min(1e-7 * values[-1])
        else:  # With fewer samples than features, the same fit is cheaper in the space of the samples.
            features, labels = map(torch.cat, zip(*self.waiting, strict=True))
            features -= mean
            values, vectors = (part.double() for part in torch.linalg.eigh(features @ features.T))
            loadings = vectors.T @ (one_hot(labels, self.classes) - prior)
            explained = loadings.square().sum(1)
        if not values[-1] > 0:
            raise InputError("The classifier's input is the same for every sample, so it cannot be fitted.")
        values = values.clamp_min(0)
        candidates = values[-1] * torch.logspace(-6, 0, 37, device=values.device).double().clamp_min(least)
        fitted = values / (values + candidates[:, None])
        residual = self.count * (1 - prior.square().sum()) - (fitted * (2 - fitted)) @ explained
        regulariser = candidates[(residual / (self.count - 1 - fitted.sum(1)).square()).argmin()]
        weight = (vectors @ (loadings / (values + regulariser)[:, None])).T
        if self.gram is None:
            weight = (weight.float() @ features).double()
        return weight, prior - weight @ (mean + self.origin)
