"""What is fitted on a model's features: a linear head, its temperature, and a detector of unknown images."""

from orthokit.features._bank import FeatureBank
from orthokit.features._frames import frame_statistics
from orthokit.features._head import HeadFit, fit_linear_head
from orthokit.features._temperature import fit_temperature
from orthokit.features._unknown import UnknownDetector, fit_unknown_detector, lower_confidence

__all__ = [
    "FeatureBank",
    "HeadFit",
    "UnknownDetector",
    "fit_linear_head",
    "fit_temperature",
    "fit_unknown_detector",
    "frame_statistics",
    "lower_confidence",
]
