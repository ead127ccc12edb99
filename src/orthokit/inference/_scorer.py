"""From pixels to class scores."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from orthokit._core.isolation import device_of, in_mode
from orthokit.config.run_config import ModelSpec
from orthokit.data import Normaliser, Split
from orthokit.heads import scores_of

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 2**17, 2**21


class Scorer(nn.Module):
    """A model with its preprocessing and temperature. Its logits are the mean over ``views`` of each image.

    Three views are the image and its moves by one pixel along the diagonal. Six add their mirror images.
    """

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.model, self.views, self.temperature = model, spec.views, spec.temperature
        self.normaliser = spec.normaliser().to(device_of(model))

    def forward(self, pixels: Tensor) -> Tensor:
        views = [self.normaliser(pixels)]
        if self.views > 1:
            padded = pad(views[0], (1, 1, 1, 1), "replicate")
            views += [padded[..., :-2, :-2], padded[..., 2:, 2:]]
        if self.views > 3:
            views += [view.flip(3) for view in views]
        logits = torch.stack([scores_of(self.model(view))[0].float() for view in views])
        return logits.mean(0) / self.temperature

    @torch.no_grad()
    def logits(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the logits of the pixels, a batch at a time."""
        for chunk in chunks:
            for batch in chunk.split(inference_batch_size(self.normaliser)) if len(chunk) else ():
                with in_mode(self.model, training=False):
                    logits = self(batch.to(self.normaliser.scale.device))
                yield logits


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
