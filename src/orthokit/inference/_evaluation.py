"""A model's predictions on labelled images, and how good they are."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_CALIBRATION_BINS = 15


class Evaluation(NamedTuple):
    """For each image: its class, the class predicted and with what confidence, and the cross-entropy."""

    labels: Tensor
    predicted: Tensor
    confidence: Tensor
    loss: Tensor

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Evaluation":
        """Read the predictions from ``(images, classes)`` logits."""
        labels = labels.to(logits.device)
        confidence, predicted = logits.softmax(1).max(1)
        return cls(labels, predicted, confidence, cross_entropy(logits, labels, reduction="none"))

    @classmethod
    def cat(cls, parts: Iterable["Evaluation"]) -> "Evaluation":
        """Join evaluations on the CPU."""
        parts = [part for part in parts if len(part.labels)] or [
            cls.of(torch.empty(0, 2), torch.empty(0).long())
        ]
        return cls(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))

    @property
    def correct(self) -> Tensor:
        """Whether each image was classified correctly."""
        return self.predicted == self.labels

    @property
    def accuracy(self) -> float | None:
        """The fraction that was, if there are any images."""
        return self.correct.double().mean().item() if len(self.labels) else None

    def metrics(self) -> dict[str, float]:
        """Return the accuracy, its mean over the classes present, and the expected calibration error."""
        correct, confidence, counts = self.correct.double(), self.confidence.double(), self.labels.bincount()
        bins = (confidence * _CALIBRATION_BINS).long().clamp(0, _CALIBRATION_BINS - 1)
        return {
            "accuracy": correct.mean().item(),
            "balanced_accuracy": (self.labels.bincount(correct) / counts)[counts > 0].mean().item(),
            "calibration_error": (bins.bincount(correct - confidence).abs().sum() / len(correct)).item(),
        }
