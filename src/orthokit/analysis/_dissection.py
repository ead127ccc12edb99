"""Network dissection: which channels of a layer mark where a concept is."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from orthokit._core.batches import batches_of
from orthokit._core.errors import InputError
from orthokit._core.hardware import to_float64
from orthokit._core.isolation import observing, run_until
from orthokit.operators import check_weights

_VALUES_KEPT, _BAND_ENTRIES = 2**23, 2**19


@dataclass(frozen=True)
class Dissection:
    """``overlap[channel, concept]`` is the intersection over union, over all images together."""

    overlap: Tensor

    def detectors(self, least: float = 0.04) -> Tensor:
        """Return how many channels detect each concept: overlap it most, and by over ``least``."""
        best, concept = self.overlap.max(1)
        return concept[best > least].bincount(minlength=self.overlap.shape[1])


def dissect(
    model: nn.Module,
    layer: nn.Module | str,
    data: tuple[Tensor, Tensor] | Iterable[Any],
    *,
    top: float = 0.005,
) -> Dissection:
    """Overlap the places where each channel is in its ``top`` fraction of values with each concept's masks.

    ``data`` is a pair of images and ``(images, concepts, height, width)`` boolean masks, or a loader of such
    pairs. It is read twice.

    Bau, Zhou, Khosla, Oliva and Torralba, "Network Dissection", CVPR 2017.
    """

    check_weights(model)

    def maps() -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, masks in batches_of(data, model):
            with observing(model):
                outputs = run_until(layer, model, inputs)[1].float()
            if outputs.ndim != 4 or masks.ndim != 4:
                raise InputError(
                    "Dissection needs a layer's 2-D maps, and masks of (images, concepts, H, W)."
                )
            yield outputs, masks.to(outputs.device, torch.bool)

    # Each time the values grow too many, half are dropped, and so are half of those to come.
    values, keep_probability, generator = [], 1.0, torch.Generator().manual_seed(0)
    for outputs, _ in maps():
        places = outputs.movedim(1, -1).flatten(0, 2).cpu()
        values.append(places[torch.rand(len(places), generator=generator) < keep_probability])
        if sum(part.numel() for part in values) > _VALUES_KEPT:
            values = [part[torch.rand(len(part), generator=generator) < 0.5] for part in values]
            keep_probability /= 2
    if not values:
        raise InputError("The data is empty.")
    joined = torch.cat(values)
    thresholds = joined.topk(min(len(joined), round(top * len(joined)) + 1), 0).values[-1]
    intersection: Any = 0
    union: Any = 0
    for outputs, masks in maps():
        size = max(1, _BAND_ENTRIES // (outputs.shape[1] * masks.shape[2:].numel()))
        for some, own in zip(outputs.split(size), masks.split(size), strict=True):
            enlarged = interpolate(
                some.contiguous(memory_format=torch.channels_last), masks.shape[2:], mode="bilinear"
            )
            active = enlarged.movedim(1, -1).flatten(0, 2).gt_(thresholds.to(enlarged))
            inside = own.movedim(1, -1).flatten(0, 2).float()
            overlap = to_float64(active.T @ inside)
            intersection += overlap
            union += to_float64(active.sum(0)[:, None] + inside.sum(0)) - overlap
    if not isinstance(intersection, Tensor):
        raise InputError(
            "Dissection reads its data twice. Pass a pair, a list or a loader, and not a generator."
        )
    return Dissection((intersection / union.clamp_min(1)).cpu())
