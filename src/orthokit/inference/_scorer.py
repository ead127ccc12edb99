"""From pixels to class scores, features, unknown images and radii."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from orthokit._core.isolation import device_of, hooked, in_mode, no_autocast, without_tf32
from orthokit.config.run_config import ModelSpec
from orthokit.data import Normaliser, Split
from orthokit.features import UnknownDetector, frame_statistics, lower_confidence
from orthokit.operators import find_classifiers, pool_features, scores_of

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 2**17, 2**21


class Scores(NamedTuple):
    """What a scorer makes of a batch. What it was not asked for is None."""

    logits: Tensor
    features: Tensor | None = None
    """The classifier's input."""
    frames: Tensor | None = None
    unknown: Tensor | None = None
    radius: Tensor | None = None
    summary: Tensor | None = None
    """What the detector of unknown images reads."""

    def probabilities(self) -> Tensor:
        """Return the softmax, which for an unknown image is nearly flat."""
        probabilities = self.logits.softmax(1)
        return probabilities if self.unknown is None else lower_confidence(probabilities, self.unknown)


class Scorer(nn.Module):
    """A model with its preprocessing and temperature. Its logits are the mean over ``views`` of each image.

    Three views are the image and its moves by one pixel along the diagonal. Two and six add mirror images.
    """

    def __init__(
        self,
        model: nn.Module,
        spec: ModelSpec,
        detector: UnknownDetector | None = None,
        *,
        features: bool = False,
        radii: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.spec, device = model, spec, device_of(model)
        self.normaliser = spec.normaliser().to(device)
        self.detector = detector and detector.to(device)
        self.certified = None
        if radii and spec.certify is not None:
            from orthokit.certificates import CertifiedModel

            shape = spec.pixels.channels, spec.pixels.height, spec.pixels.width
            self.certified = CertifiedModel(_OnImages(Scorer(model, spec)), shape)
        runner = next(part for part in (self.certified or self).modules() if isinstance(part, Scorer))
        self._heads = [runner.model.get_submodule(name) for name in spec.heads if features or detector]
        self._hidden = spec.architecture.telling_layers(model) if self._heads else []

    def forward(self, pixels: Tensor) -> Tensor:
        views = [self.normaliser(pixels)]
        if self.spec.views >= 3:
            padded = pad(views[0], (1, 1, 1, 1), "replicate")
            views += [padded[..., :-2, :-2].contiguous(), padded[..., 2:, 2:].contiguous()]
        if self.spec.views % 2 == 0:
            views += [view.flip(3) for view in views]
        logits = [scores_of(self.model(view))[0].float() for view in views]
        return (torch.stack(logits).mean(0) if len(views) > 1 else logits[0]) / self.spec.temperature

    def score(self, pixels: Tensor) -> Scores:
        """Return all that was asked for, from one pass."""
        read: dict[nn.Module, list[Tensor]] = {}
        thread = threading.get_ident()

        def note(head: nn.Module, inputs: tuple[Tensor, ...], _: Tensor) -> None:
            if threading.get_ident() == thread:  # A service may run one model in several.
                read.setdefault(head, []).append(pool_features(head, inputs[0], pixels.shape[0]).float())

        with hooked([*self._heads, *self._hidden], note):
            if self.certified is None:
                logits, radius = self(pixels), None
            else:
                logits, radius = self.certified(pixels.movedim(3, 1) / 255)
        if not self._heads:
            return Scores(logits, radius=radius)
        with no_autocast(pixels.device):
            means = {layer: torch.stack(views).mean(0) for layer, views in read.items()}
            features = torch.cat([mean for layer, mean in means.items() if layer in self._heads], 1)
            summary = torch.cat([means[layer] for layer in self._hidden], 1) if self._hidden else features
            frames = frame_statistics(pixels / 255)
            failed = logits.isnan().any(1)  # An export cannot refuse NaN.
            unknown = None if self.detector is None else self.detector(summary, frames) | failed
        return Scores(logits, features, frames, unknown, radius, summary)

    @torch.no_grad()
    def scores(self, chunks: Iterable[Tensor], *, use_bfloat16: bool = False) -> Iterator[Scores]:
        """Score the pixels, a batch at a time."""
        device = self.normaliser.scale.device
        for chunk in chunks:
            for batch in chunk.split(inference_batch_size(self.normaliser)) if len(chunk) else ():
                with (
                    in_mode(self.model, training=False),
                    without_tf32(device),
                    torch.autocast(device.type, torch.bfloat16, use_bfloat16),
                ):
                    scores = self.score(batch.to(device))
                yield scores


class _OnImages(nn.Module):
    """A scorer of ``(batch, channels, height, width)`` images from 0 to 1, the units of a radius."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    def forward(self, images: Tensor) -> Tensor:
        return self.scorer(images.permute(0, 2, 3, 1) * 255)


class Loader:
    """A split as ``(inputs, labels)`` batches in order, as often as it is read."""

    def __init__(self, split: Split, normaliser: Normaliser) -> None:
        self.split, self.normaliser = split, normaliser

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        size, device = inference_batch_size(self.normaliser), self.normaliser.scale.device
        inputs = (self.normaliser(pixels.to(device)) for pixels in self.split.batches(size))
        return zip(inputs, self.split.labels.split(size), strict=True)


def inference_batch_size(normaliser: Normaliser) -> int:
    """Return how many images to score at once."""
    height, width = normaliser.size
    pixels = _CPU_BATCH_PIXELS if normaliser.scale.is_cpu else _GPU_BATCH_PIXELS
    return max(8 if height * width <= 2**17 else 1, pixels // (height * width))


def place_(model: nn.Module, spec: ModelSpec, device: torch.device) -> None:
    """Move a model to a device, in the memory format that suits it."""
    layout = torch.channels_last if spec.architecture.channels_last else torch.preserve_format
    model.to(device, memory_format=layout)  # type: ignore[call-overload]


def with_heads(spec: ModelSpec, model: nn.Module) -> ModelSpec:
    """Return the spec with the names of the model's classifiers, whose input is an image's features."""
    if spec.heads:
        return spec
    example = torch.zeros(2, *spec.architecture.input_shape, device=device_of(model))
    found = {classifier.module for classifier in find_classifiers(model, example)}
    return dataclasses.replace(spec, heads=[name for name, part in model.named_modules() if part in found])
