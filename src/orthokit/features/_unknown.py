"""Telling unknown images by the Mahalanobis distance of unit-length features (Müller and Hein 2025)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from orthokit._core.errors import InputError
from orthokit.features._frames import frame_limits, outside_limits

_RANK = 128
_SHRINKAGE = 0.1  # Of the mean variance, added in every direction.
_FOLDS, _COVARIANCE_ROWS, _HELD_OUT_ROWS = 5, 384, 4096
# The aim for known images. It leaves room under 5% for the error of a threshold from a small sample.
_FLAGGED = 0.02
_ENOUGH_VALIDATION, _ENOUGH_FOR_QUANTILE = 30, 300
_RADIUS_PRIOR = 3  # A class's radius is shrunk toward the common one, as if by this many images.
_KEPT_CONFIDENCE = 0.05


class UnknownDetector(nn.Module):
    """Flags an image that is far from every class, or whose frame is blank, colourless or noise.

    It holds ``(classes + 128) × width`` numbers, and flags nothing until it is fitted or loaded.
    """

    means: Tensor
    axes: Tensor
    radii: Tensor
    limits: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("axes", torch.zeros(min(_RANK, width), width))
        # Finite, because model files refuse infinity.
        self.register_buffer("radii", torch.full((classes,), 1e30))
        self.register_buffer("limits", torch.tensor([0.0, 0.0, 1e30]))

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        """Return which images are unknown, from the classifier's input and :func:`frame_statistics`."""
        return (self.novelty(features) > 1) | outside_limits(frames, self.limits)

    def novelty(self, features: Tensor) -> Tensor:
        """Return the squared distance to the nearest class, in units of its threshold. Avoid autocast."""
        return (_distances(normalize(features.float()), self.means, self.axes) / self.radii).amin(1)


def lower_confidence(probabilities: Tensor, unknown: Tensor) -> Tensor:
    """Move unknown images' probabilities 95% of the way to uniform, which keeps their order and their sum.

    >>> lower_confidence(torch.tensor([[1.0, 0.0], [1.0, 0.0]]), torch.tensor([False, True]))
    tensor([[1.0000, 0.0000],
            [0.5250, 0.4750]])
    """
    flattened = _KEPT_CONFIDENCE * probabilities + (1 - _KEPT_CONFIDENCE) / probabilities.shape[1]
    return torch.where(unknown[:, None], flattened, probabilities)


@torch.no_grad()
def fit_unknown_detector(
    features: Tensor,
    labels: Tensor,
    frames: Tensor,
    groups: Tensor | None = None,
    *,
    classes: int | None = None,
    validation: Tensor | None = None,
) -> UnknownDetector:
    """Fit a detector to the training images, on the CPU, so that it flags about 2% of new known ones.

    The threshold comes from cross-validation, in which images of one group stay together. A network that
    was trained on the images has drawn their features together, so give its ``validation`` features too,
    however few. If no class has two groups and there is no validation, only frames are ever flagged.
    """
    unit, labels = normalize(features.cpu().float()), labels.cpu()
    if not unit.sum().isfinite():
        raise InputError("The classifier's input holds NaN or infinity. Check the scale of the inputs.")
    groups = torch.arange(len(labels)) if groups is None else groups.cpu().unique(return_inverse=True)[1]
    classes = classes or int(labels.max()) + 1
    detector = UnknownDetector(unit.shape[1], classes)
    detector.limits = frame_limits(frames.cpu())
    # Classes take turns, so that the first rows speak for a rare class too.
    order = _rank_in_class(labels).argsort(stable=True)
    detector.means, axes = _gaussians(unit, labels, order, classes)
    detector.axes[: len(axes)] = axes

    distances, held_labels = _cross_validated(unit, labels, groups, order, classes)
    log_radii, scores = _log_radii(distances, held_labels)
    if validation is not None and len(validation):
        unseen = _distances(normalize(validation.cpu().float()), detector.means, detector.axes)
        unseen = (unseen.log() - log_radii).amin(1)
        if len(unseen) >= _ENOUGH_VALIDATION or len(scores) < 2:
            scores = unseen
        else:  # Too few to show the spread, but enough to show a shift.
            scores = scores + (unseen.mean() - scores.mean()).clamp_min(0)
    if len(scores) > 1:
        detector.radii = (log_radii + _upper_bound(scores)).exp().clamp_max(1e30)
    return detector


def _distances(unit: Tensor, means: Tensor, axes: Tensor) -> Tensor:
    """Return ``‖x − mean‖² − ‖axes·(x − mean)‖²`` for each image and class: Mahalanobis, times a constant."""
    # Near the origin, the expanded squares do not cancel.
    centre = means.mean(0)
    unit, means = unit - centre, means - centre
    return (_squared_distances(unit, means) - _squared_distances(unit @ axes.T, means @ axes.T)).clamp_min(
        1e-7
    )


def _squared_distances(points: Tensor, others: Tensor) -> Tensor:
    return points.square().sum(1, keepdim=True) + others.square().sum(1) - 2 * points @ others.T


def _gaussians(unit: Tensor, labels: Tensor, rows: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the class means of these rows, and the scaled axes of the first ones' shared covariance."""
    bins = torch.full_like(labels, classes).index_copy_(0, rows, labels[rows])
    counts = bins.bincount(minlength=classes)[:classes, None]
    sums = unit.new_zeros(classes + 1, unit.shape[1]).index_add_(0, bins, unit)[:classes]
    means = torch.where(counts > 0, sums / counts, sums.sum(0) / len(rows))
    rows = rows[:_COVARIANCE_ROWS]
    residuals = unit[rows] - means[labels[rows]]
    values, vectors = torch.linalg.eigh((residuals @ residuals.T).double())
    floor, rank = _SHRINKAGE * values.sum() / unit.shape[1] + 1e-7, min(_RANK, unit.shape[1])
    return means, (vectors[:, -rank:] / (values[-rank:].clamp_min(0) + floor).sqrt()).T.float() @ residuals


def _cross_validated(
    unit: Tensor, labels: Tensor, groups: Tensor, order: Tensor, classes: int
) -> tuple[Tensor, Tensor]:
    """Return held-out images' log distances to each class, and their labels."""
    first = torch.full((int(groups.max()) + 1,), len(groups))
    first.scatter_reduce_(0, groups, torch.arange(len(groups)), "amin")
    folds = (_rank_in_class(labels[first]) % _FOLDS)[groups]
    sampled = torch.arange(len(labels)) % math.ceil(len(labels) / _HELD_OUT_ROWS) == 0
    distances, held_labels = [unit.new_zeros(0, classes)], [labels[:0]]
    for fold in folds.unique().tolist():
        kept = order[folds[order] != fold]
        # An image whose whole class is held out is not a known one.
        held = sampled & (folds == fold) & torch.isin(labels, labels[kept])
        if held.any():
            distances.append(_distances(unit[held], *_gaussians(unit, labels, kept, classes)).log())
            held_labels.append(labels[held])
    return torch.cat(distances), torch.cat(held_labels)


def _log_radii(distances: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's typical log distance, less the mean, and each image's score by radii without it."""
    own = distances.gather(1, labels[:, None])[:, 0]
    counts = labels.bincount(minlength=distances.shape[1]) + _RADIUS_PRIOR
    sums = own.new_zeros(len(counts)).index_add_(0, labels, own - own.mean())
    without = (sums[labels] - (own - own.mean())) / (counts[labels] - 1)
    scores = (distances - sums / counts).scatter_(1, labels[:, None], (own - without)[:, None])
    return sums / counts, scores.amin(1)


def _upper_bound(scores: Tensor) -> Tensor:
    """Return what a new score exceeds with probability ``_FLAGGED``, and never less than a tie."""
    from scipy.special import stdtrit

    count, middle = len(scores), scores.quantile(0.5)
    if count >= _ENOUGH_FOR_QUANTILE:
        return scores.quantile(1 - _FLAGGED, interpolation="higher") + 1e-3
    # A small sample has no such quantile: take Student's prediction bound, with the upper half's spread.
    spread = (2 * (scores - middle).clamp_min(0).square().mean()).sqrt()
    return middle + float(stdtrit(count / 2, 1 - _FLAGGED)) * math.sqrt(1 + 1 / count) * spread + 1e-3


def _rank_in_class(labels: Tensor) -> Tensor:
    """Return how many earlier images have each image's label."""
    ordered, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).index_copy_(0, order, ranks)
