"""A model's predictions on labelled images, and how good they are."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from orthokit.inference._scorer import Scores

_CALIBRATION_BINS = 15


class Evaluation(NamedTuple):
    """For each image: its class, the class predicted and with what confidence, and the cross-entropy."""

    labels: Tensor
    """An image of a class that the model lacks has -1."""
    predicted: Tensor
    confidence: Tensor
    loss: Tensor
    unknown: Tensor
    radius: Tensor
    """0 where nothing is proved."""

    @classmethod
    def of(cls, scores: Scores, labels: Tensor) -> "Evaluation":
        """Read the predictions from a batch's scores."""
        labels, predicted = labels.to(scores.logits.device), scores.logits.argmax(1)
        return cls(
            labels,
            predicted,
            scores.probabilities().amax(1),
            cross_entropy(scores.logits, labels, reduction="none", ignore_index=-1),
            torch.zeros_like(labels, dtype=torch.bool) if scores.unknown is None else scores.unknown,
            scores.logits.new_zeros(len(labels)) if scores.radius is None else scores.radius,
        )

    @classmethod
    def cat(cls, parts: Iterable["Evaluation"]) -> "Evaluation":
        """Join evaluations on the CPU."""
        parts = list(parts) or [cls.of(Scores(torch.empty(0, 2)), torch.empty(0).long())]
        return cls(*(torch.cat([part.cpu() for part in column]) for column in zip(*parts, strict=True)))

    def take(self, rows: Tensor | slice) -> "Evaluation":
        """Return the evaluation of some of the images."""
        return Evaluation(*(column[rows] for column in self))

    @property
    def correct(self) -> Tensor:
        """Whether each image was classified correctly."""
        return self.predicted == self.labels

    @property
    def accuracy(self) -> float | None:
        """The fraction that was, if there are any images."""
        return _mean(self.correct)

    def certified_accuracy(self, radius: float) -> float | None:
        """Return the fraction of the images that are correct, and provably stay so within a radius."""
        return _mean(self.correct & (self.radius > radius))

    def metrics(self) -> dict[str, float | None]:
        """Return the accuracy, its mean over the classes present, and the expected calibration error.

        The last is over the images that are not unknown, as those have their confidence lowered on purpose.
        """
        known = self.take(~self.unknown)
        bins = (known.confidence * _CALIBRATION_BINS).long().clamp(0, _CALIBRATION_BINS - 1)
        gaps = bins.bincount(known.correct.double() - known.confidence).abs()
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": _mean(self.correct * class_weights(self.labels)),
            "calibration_error": gaps.sum().item() / len(bins) if len(bins) else None,
        }


def class_weights(labels: Tensor) -> Tensor:
    """Return a weight for each image, with a mean of 1, under which the classes present count alike."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    return counts.double().mean() / counts[classes]


def _mean(values: Tensor) -> float | None:
    return values.double().mean().item() if len(values) else None
