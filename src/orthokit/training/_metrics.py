"""A model's answers on images, and how good they are."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from orthokit._core.isolation import in_mode
from orthokit.data import Normaliser, Split
from orthokit.heads import scores_of
from orthokit.training._team import Team

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 2**17, 2**21
_CALIBRATION_BINS = 15
_MOST_CALIBRATED, _CALIBRATED_ENTRIES = 2000, 2**22


class Scorer(nn.Module):
    """From pixels to class scores, as the mean over ``views`` of each image.

    Three views are the image and its moves by one pixel along the diagonal. Six add their mirror images.
    """

    def __init__(
        self, model: nn.Module, normaliser: Normaliser, views: int = 1, temperature: float = 1.0
    ) -> None:
        super().__init__()
        self.model, self.normaliser, self.views, self.temperature = model, normaliser, views, temperature

    def forward(self, pixels: Tensor) -> Tensor:
        views = [self.normaliser(pixels)]
        if self.views > 1:
            padded = pad(views[0], (1, 1, 1, 1), "replicate")
            views += [padded[..., :-2, :-2], padded[..., 2:, 2:]]
        if self.views > 3:
            views += [view.flip(3) for view in views]
        return (
            torch.stack([scores_of(self.model(view))[0].float() for view in views]).mean(0) / self.temperature
        )

    def calibrated(self, val: Split, team: Team) -> "Scorer":
        """Return the scorer at the temperature that suits the validation images. No prediction changes.

        As in Platt's method, the labels are softened by one imagined mistake, so that a model that makes
        none on a few images is not taken to be certain.
        """
        team.match_buffers(self.model)
        if not val:
            return self
        most = max(1, min(_MOST_CALIBRATED, _CALIBRATED_ENTRIES // (int(val.labels.max()) + 1)))
        val = val.take(slice(None, None, -(-len(val) // most)))
        scores, labels = (
            torch.cat(list(self.scores(val.batches(self.batch_size)))).cpu().double(),
            val.labels.cpu(),
        )
        doubt = 1 / (len(val) + 2)
        own = scores.gather(1, labels[:, None])[:, 0]
        wanted = torch.lerp(own, (scores.sum(1) - own) / (scores.shape[1] - 1), doubt).mean()
        # The cross-entropy is least where the expected score is the labels'. Heat lowers the former.
        logarithm = 0.0
        for halving in range(16):
            expected = ((scores / math.exp(logarithm)).softmax(1) * scores).sum(1).mean()
            logarithm += math.copysign(2 / 2**halving, expected - wanted)
        return Scorer(
            self.model, self.normaliser, self.views, team.agree(self.temperature * math.exp(logarithm))
        )

    @property
    def batch_size(self) -> int:
        """How many images to score at once."""
        height, width = self.normaliser.size
        pixels = _CPU_BATCH_PIXELS if self.normaliser.scale.is_cpu else _GPU_BATCH_PIXELS
        return max(8 if height * width <= 2**17 else 1, pixels // (height * width))

    @torch.no_grad()
    def scores(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the scores of the pixels, a batch at a time."""
        for chunk in chunks:
            for batch in chunk.split(self.batch_size) if len(chunk) else ():
                with in_mode(self.model, training=False):
                    scores = self(batch.to(self.normaliser.scale.device))
                yield scores


@dataclass(frozen=True)
class Loader:
    """A split as ``(inputs, labels)`` batches in order, as often as it is read."""

    split: Split
    scorer: Scorer

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        normaliser, size = self.scorer.normaliser, self.scorer.batch_size
        inputs = (normaliser(pixels.to(normaliser.scale.device)) for pixels in self.split.batches(size))
        return zip(inputs, self.split.labels.split(size), strict=True)


class Answers(NamedTuple):
    """For each image: its class, the class predicted and with what confidence, and the cross-entropy."""

    labels: Tensor
    predicted: Tensor
    confidence: Tensor
    loss: Tensor

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor) -> "Answers":
        """Read the answers from ``(images, classes)`` scores."""
        labels = labels.to(scores.device)
        confidence, predicted = scores.softmax(1).max(1)
        return cls(labels, predicted, confidence, cross_entropy(scores, labels, reduction="none"))

    @classmethod
    def joined(cls, parts: list["Answers"]) -> "Answers":
        """Join answers on the CPU."""
        parts = [part for part in parts if len(part.labels)] or [
            cls.of(torch.empty(0, 2), torch.empty(0).long())
        ]
        return cls(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))

    @property
    def right(self) -> Tensor:
        """Whether each image was classified correctly."""
        return self.predicted == self.labels

    def figures(self) -> dict[str, float]:
        """Return the accuracy, its mean over the classes present, and the expected calibration error."""
        right, confidence, counts = self.right.double(), self.confidence.double(), self.labels.bincount()
        bins = (confidence * _CALIBRATION_BINS).long().clamp(0, _CALIBRATION_BINS - 1)
        return {
            "accuracy": right.mean().item(),
            "balanced_accuracy": (self.labels.bincount(right) / counts)[counts > 0].mean().item(),
            "calibration_error": (bins.bincount(right - confidence).abs().sum() / len(right)).item(),
        }


def answer(scorer: Scorer, split: Split, team: Team) -> Answers:
    """Classify a split, of which each process takes its part. Every image counts exactly once."""
    team.match_buffers(scorer.model)
    own = split.take(team.share(torch.arange(len(split))).numpy()) if team.size > 1 else split
    batches = zip(
        scorer.scores(own.batches(scorer.batch_size)), own.labels.split(scorer.batch_size), strict=False
    )
    return Answers.joined(team.gather(Answers.joined([Answers.of(*batch) for batch in batches])))
