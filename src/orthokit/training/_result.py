"""A trained model, its predictions on held-out images, and the figures that they give."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from orthokit.config.run_config import ModelSpec
from orthokit.data import Dataset
from orthokit.features import FeatureBank, UnknownDetector
from orthokit.inference import Evaluation
from orthokit.training._loop import Row


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """A trained model and its record."""

    model: nn.Module
    spec: ModelSpec
    """The plan's, with the temperature that was fitted."""
    data: Dataset
    test: Evaluation
    """Of the test split. With none, it is cross-validated: the training images, and then an earlier run's."""
    val: Evaluation
    seconds: float
    history: list[Row] = field(default_factory=list)
    kept_epoch: int = 0
    detector: UnknownDetector | None = None
    bound: float | None = None
    """Of a certified network: the Lipschitz bound from pixels to features."""
    calibrated_on_test: bool = False
    """Whether the test images set the temperature, for want of others. They then cannot judge it."""
    bank: FeatureBank | None = None
    """The features that a frozen body's head was fitted to."""

    @property
    def metrics(self) -> dict[str, Any]:
        """What ``metrics.json`` holds."""
        data, test, val, radius = self.data, self.test.metrics(), self.val.metrics(), self.spec.certify
        unseen = self.test.take(data.unseen()) if data.test else self.test
        trained_on = len(data.train) if self.bank is None else max(len(data.train), len(self.bank.labels))
        metrics = {
            "test_accuracy": test["accuracy"],
            "balanced_test_accuracy": test["balanced_accuracy"],
            "unseen_test_accuracy": unseen.accuracy,
            "cross_validated": not data.test,
            "calibration_error": None if self.calibrated_on_test else test["calibration_error"],
            "validation_accuracy": val["accuracy"],
            "validation_calibration_error": val["calibration_error"],
            "seconds": self.seconds,
            "kept_epoch": self.kept_epoch,
            "images": {"train": trained_on, "val": len(data.val), "test": len(self.test.labels)},
            "test_images_in_training": len(self.test.labels) - len(unseen.labels),
            "unreadable_images": len(data.unreadable),
            "classes": self.spec.classes,
        }
        if radius is not None:
            metrics |= {"radius": radius, "certified_accuracy": self.test.certified_accuracy(radius)}
            metrics["lipschitz_bound"] = self.bound
        return metrics
