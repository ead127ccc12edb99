"""Decoded training, validation and test images."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orthokit.data._pixels import PixelFormat, to_pixels
from orthokit.data._source import Source
from orthokit.errors import InputError

_SHARES = {"test": 0.2, "val": 0.1}
# More held-out images than this would cost training more than they add to the measurement.
_MOST_HELD_OUT = {"test": 10_000, "val": 2_000}


@dataclass(frozen=True)
class Split:
    """Pixels, and for each image the index of its class."""

    pixels: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Any) -> "Split":
        """Return some of the images."""
        return Split(self.pixels[rows], self.labels[rows])

    def to(self, device: torch.device) -> "Split":
        """Return the images on a device."""
        return Split(self.pixels.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Dataset:
    """The three splits. The validation split is empty if no class can spare an image for it."""

    classes: list[str]
    train: Split
    val: Split
    test: Split


def decode_splits(source: Source, form: PixelFormat) -> Dataset:
    """Decode every image, and cut a missing test or validation split from the training images."""
    _check_classes(source)
    splits = _decode(source, form)
    for name, share in _SHARES.items():
        if name not in splits:
            train = splits["train"]
            kept, held = cut(train.labels.numpy(), min(share, _MOST_HELD_OUT[name] / len(train)))
            splits["train"], splits[name] = train.take(kept), train.take(held)
    if not splits["test"]:
        raise InputError(
            f"{source.name} has too few images to keep any for testing. Give a class at least 3."
        )
    return Dataset(source.classes, **splits)


def cut(labels: NDArray[Any], share: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows to keep and the rows to hold out: that share of each class, and never all of it.

    The cut does not depend on the run's seed, so runs on the same data are tested on the same images.
    scikit-learn's stratified split is no use here, as it refuses a class with one image.
    """
    order = np.random.RandomState(0).permutation(len(labels))  # This generator's stream never changes.
    order = order[np.argsort(labels[order], kind="stable")]
    rank = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    held = rank < np.floor(np.bincount(labels) * share + 0.5)[labels[order]]
    return np.sort(order[~held]), np.sort(order[held])


def fingerprints(pixels: Tensor) -> Tensor:
    """Return a 64-bit hash of each image."""
    digests = (hashlib.blake2b(image.data, digest_size=8).digest() for image in pixels.contiguous().numpy())
    return torch.from_numpy(np.frombuffer(b"".join(digests), "<i8").copy())


def _decode(source: Source, form: PixelFormat) -> dict[str, Split]:
    splits, failures = {}, []
    for name, part in source.parts.items():
        try:
            splits[name] = Split(to_pixels(part.images, form), torch.as_tensor(part.labels).long())
        except InputError as error:
            failures.append(f"In {source.name} ({name}): {error}")
    if failures:
        raise InputError("\n".join(failures))
    return splits


def _check_classes(source: Source) -> None:
    trained = set(source.parts["train"].labels.tolist())
    if len(trained) < 2:
        raise InputError(
            f"{source.name} has training images of one class only, {source.classes[trained.pop()]!r}. "
            "A classifier needs at least two."
        )
    if untrained := [name for index, name in enumerate(source.classes) if index not in trained]:
        raise InputError(
            f"{source.name} has no training images of {untrained[:10]}, which its other splits hold. "
            "Add some, or check that the names are spelt alike."
        )
