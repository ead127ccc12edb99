"""A model's scores on images, and how good they are."""

import torch
from torch import Tensor, nn

from orthokit.data import Normaliser
from orthokit.heads import scores_of
from orthokit.isolation import in_mode

_BATCH_PIXELS = 2**18
_CALIBRATION_BINS = 15


def batch_size_for(normaliser: Normaliser) -> int:
    """Return how many images to score at once."""
    height, width = normaliser.size
    return max(16, _BATCH_PIXELS // (height * width))


@torch.no_grad()
def probabilities(model: nn.Module, normaliser: Normaliser, pixels: Tensor) -> Tensor:
    """Return each image's class probabilities, on the CPU."""
    with in_mode(model, training=False):
        scores = [
            scores_of(model(normaliser(batch.to(normaliser.scale.device))))[0]
            for batch in pixels.split(batch_size_for(normaliser))
        ]
    return torch.cat(scores).float().softmax(1).cpu()


def accuracy_figures(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the accuracy, its mean over the classes present, and the expected calibration error."""
    confidence, predicted = probabilities.double().max(1)
    right = (predicted == labels).double()
    counts = labels.bincount()
    bins = (confidence * _CALIBRATION_BINS).long().clamp_max(_CALIBRATION_BINS - 1)
    return {
        "accuracy": right.mean().item(),
        "balanced_accuracy": (labels.bincount(right) / counts)[counts > 0].mean().item(),
        "calibration_error": (bins.bincount(right - confidence).abs().sum() / len(labels)).item(),
    }
