"""Decoded training, validation and test images."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit.data.images import Failure, PixelFormat, store, unreadable_error
from orthokit.data.readers import Source, cut

# More held-out images than these would cost training more than they add to the measurement.
_HELD_OUT = {"test": (0.2, 10_000), "val": (0.1, 2_000)}
_GPU_SHARE = 0.4  # Of its free memory, for one split's pixels.


@dataclass(frozen=True)
class Split:
    """Some ``rows`` of a store of pixels, which may be a mapped file, and what is known of each."""

    store: Tensor
    rows: Tensor
    labels: Tensor
    fingerprints: Tensor
    origins: NDArray[Any]
    """Each image's file, or its position in its array."""

    def __len__(self) -> int:
        return len(self.labels)

    def pixels(self, positions: Tensor | slice = slice(None)) -> Tensor:
        """Read some of the images."""
        return self.store.index_select(0, self.rows[positions])

    def batches(self, size: int) -> Iterator[Tensor]:
        """Read all the images, in order."""
        return (self.pixels(slice(start, start + size)) for start in range(0, len(self), size))

    def take(self, positions: Any) -> "Split":
        """Return some of the images, without reading them."""
        rows, labels, prints = (column[positions] for column in (self.rows, self.labels, self.fingerprints))
        return Split(self.store, rows, labels, prints, self.origins[positions])

    def share(self, share: float) -> "Split":
        """Return that share of each class, and at least one of each. A smaller share lies within a larger."""
        return self if share >= 1 else self.take(cut(self.labels.cpu().numpy(), 1 - share)[0])

    def near(self, device: torch.device) -> "Split":
        """Return the images on the device if they fit there, and otherwise as they are."""
        size = len(self) * self.store[:1].nbytes
        if self.store.device.type == device.type or size > _GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
            return self
        moved = self.store.new_empty(len(self), *self.store.shape[1:], device=device)
        step = max(1, 2**26 // max(1, self.store[:1].nbytes))
        for place, batch in zip(moved.split(step), self.batches(step), strict=False):
            place.copy_(batch)
        rows = torch.arange(len(self), device=device)
        return dataclasses.replace(self, store=moved, rows=rows, labels=self.labels.to(device))


@dataclass(frozen=True)
class Dataset:
    """The three splits. The validation split is empty if no class can spare an image for it."""

    classes: list[str]
    train: Split
    val: Split
    test: Split
    unreadable: Sequence[Failure] = ()
    """The files that were left out, each with the reason."""

    def digest(self) -> str:
        """Return a hash of the classes, and of each split's images and labels in their order."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for split in (self.train, self.val, self.test):
            digest.update(split.fingerprints.numpy().tobytes() + split.labels.cpu().numpy().tobytes())
        return digest.hexdigest()

    def leaks(self) -> NDArray[Any]:
        """Return the origins of the test images that are also training images."""
        return self.test.origins[torch.isin(self.test.fingerprints, self.train.fingerprints).numpy()]


def decode_splits(
    source: Source,
    form: PixelFormat,
    *,
    validation: float | None = None,
    skip_unreadable: bool = False,
    progress: bool = False,
) -> Dataset:
    """Decode every image, and cut a missing test or validation split from the training images."""
    _check_classes(source, source.parts["train"].labels)
    splits, failures = {}, []
    for name in source.parts:
        splits[name], unreadable = _decode(source, name, form, progress)
        failures += unreadable
    if failures and not (skip_unreadable and splits["train"]):
        raise unreadable_error(failures)
    for name, (share, most) in _HELD_OUT.items():
        if name not in splits:
            asked = validation if name == "val" else None
            share = min(share, most / len(splits["train"])) if asked is None else asked
            splits["train"], splits[name] = _hold_out(splits["train"], share)
    _check_classes(source, splits["train"].labels.numpy())
    if not splits["test"]:
        raise InputError(
            f"{source.name} has too few images to keep any for testing. Give a class 3 different ones."
        )
    return Dataset(source.classes, **splits, unreadable=failures)


def whole_split(source: Source, name: str, form: PixelFormat) -> Split:
    """Decode one of a source's parts as it is."""
    split, failures = _decode(source, name, form, progress=False)
    if failures:
        raise unreadable_error(failures, skippable=False)
    return split


def _decode(source: Source, name: str, form: PixelFormat, progress: bool) -> tuple[Split, list[Failure]]:
    part = source.parts[name]
    found = store(part.images, form, f"{source.place} {name}", progress=progress)
    files = isinstance(part.images, list)
    origins = np.fromiter(part.images, object)[found.read] if files else np.array(found.read)
    labels = torch.as_tensor(part.labels[found.read]).long()
    return Split(found.pixels, found.rows, labels, found.fingerprints, origins), found.failures


def _hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Cut a split in two. Copies of an image stay together, or the model would be tested on what it saw."""
    prints, labels = split.fingerprints.numpy(), split.labels.numpy()
    originals = np.sort(np.unique(prints, return_index=True)[1])
    held = np.isin(prints, prints[originals[cut(labels[originals], share)[1]]])
    # A class may consist of copies of another's images, and it must keep some to train on.
    held &= ~np.isin(prints, prints[~np.isin(labels, labels[~held])])
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))


def _check_classes(source: Source, training_labels: NDArray[Any]) -> None:
    trained = set(training_labels.tolist())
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
