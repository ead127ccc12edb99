"""Decoded training, validation and test images."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit.data._cuts import fold_numbers
from orthokit.data._identities import Identities
from orthokit.data._seen import Copies, record
from orthokit.data.images import Failure, hashes
from orthokit.data.readers import cut

_GPU_SHARE = 0.4  # Of its free memory, for one split's pixels.
_TITLES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Split:
    """Some ``rows`` of a store of pixels, which may be a mapped file, and what is known of each."""

    store: Tensor
    rows: Tensor
    labels: Tensor
    fingerprints: Tensor
    origins: NDArray[Any]
    """Each image's file, or its position in its array."""
    identities: Identities
    part: str
    """The part of the source that it is, or was cut from."""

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
        if isinstance(positions, Tensor):  # NumPy would take a tensor of one number for that number.
            positions = positions.numpy(force=True)
        rows, labels, prints = (column[positions] for column in (self.rows, self.labels, self.fingerprints))
        return Split(
            self.store,
            rows,
            labels,
            prints,
            self.origins[positions],
            self.identities.take(positions),
            self.part,
        )

    def joined(self, other: "Split") -> "Split":
        """Return these images and then another split's, which was cut from the same part."""
        return dataclasses.replace(
            self,
            rows=torch.cat([self.rows, other.rows]),
            labels=torch.cat([self.labels, other.labels]),
            fingerprints=torch.cat([self.fingerprints, other.fingerprints]),
            origins=np.concatenate([self.origins, other.origins]),
            identities=Identities._make(
                map(np.concatenate, zip(self.identities, other.identities, strict=True))
            ),
        )

    def share(self, share: float) -> "Split":
        """Return that share of each class, and at least one of each. A smaller share lies within a larger."""
        return self if share >= 1 else self.take(cut(self.labels.cpu().numpy(), 1 - share)[0])

    def folds(self, k: int) -> list[tuple["Split", "Split"]]:
        """Return ``k`` stratified pairs of training and held-out images. Copies and groups stay together."""
        families = self.identities.families
        if not 2 <= k <= (count := len(np.unique(families))):
            raise InputError(
                f"Cannot make {k} folds of {count:,} different pictures or groups. "
                "There must be at least two folds, and a picture for each."
            )
        folds = fold_numbers(families, self.labels.cpu().numpy(), k)
        return [(self.take(folds != fold), self.take(folds == fold)) for fold in range(k)]

    def to(self, device: torch.device) -> "Split":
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

    def digests(self) -> dict[str, str]:
        """Return hashes of several aspects of the data, from which :meth:`changes` tells what differs."""
        names = hashes(json.dumps(name).encode() for name in self.classes).numpy()
        splits: dict[str, Split] = {name: getattr(self, name) for name in _TITLES}
        images = {name: split.identities.exact for name, split in splits.items()}
        labelled = [images[name] ^ names[split.labels.cpu().numpy()] for name, split in splits.items()]
        sets = {
            "classes": names,
            "images": np.concatenate([*images.values()]),
            "labels": np.concatenate(labelled),
        }
        found = {
            name: hashlib.sha256(np.sort(values).data).hexdigest() for name, values in (sets | images).items()
        }
        return found | {"all": self.digest()}

    def changes(self, digests: Mapping[str, str]) -> list[str]:
        """Name what differs from the data that gave those digests, and not what follows from it."""
        differs = {name for name, digest in self.digests().items() if digests[name] != digest}
        found = ["the class names"] if "classes" in differs else []
        splits = [f"the {title} images" for name, title in _TITLES.items() if name in differs]
        if "images" in differs:
            return found + splits
        if "labels" in differs:
            return found or ["the labels"]
        return splits or (["the order of the images"] if differs else [])

    @functools.cached_property
    def overlaps(self) -> dict[tuple[str, str], Tensor]:
        """For each pair of splits, which images of the first have a copy, or their group, in the second."""
        return {
            ("test", "train"): _overlap(self.test, self.train),
            ("test", "val"): _overlap(self.test, self.val, self.train),
            ("val", "train"): _overlap(self.val, self.train),
        }

    def unseen(self) -> Tensor:
        """Mark the test images that overlap neither the training nor the validation split."""
        return ~(self.overlaps["test", "train"] | self.overlaps["test", "val"])

    def seen(self) -> dict[str, Tensor]:
        """Return the record that :class:`Seen` reads. It has the verdict on each test image, too."""
        test, unseen = torch.tensor(self.test.identities.exact), self.unseen()
        verdicts = {"test_copies": test[~unseen], "test_unseen": test[unseen]}
        return record(self.train.identities, self.val.identities) | verdicts

    def folds(self, k: int) -> list[tuple[Split, Split]]:
        """Return folds of the training images, and of the validation images if they were cut from those."""
        return (self.train.joined(self.val) if self.val.part == self.train.part else self.train).folds(k)

    def with_classes(self, classes: list[str]) -> "Dataset":
        """Return the data with its labels numbered by another list, which has every class that occurs."""
        index = {name: number for number, name in enumerate(classes)}
        numbers = torch.tensor([index.get(name, -1) for name in self.classes])
        splits = {name: getattr(self, name) for name in _TITLES}
        relabelled = {name: dataclasses.replace(s, labels=numbers[s.labels]) for name, s in splits.items()}
        return dataclasses.replace(self, classes=classes, **relabelled)


def _overlap(split: Split, other: Split, crowd: Split | None = None) -> Tensor:
    """A few frames from a fixed camera pass for copies, until they are seen in the ``crowd`` of the rest."""
    ours, theirs = split.identities, other.identities
    if split.part == other.part:
        copies = np.isin(ours.pictures, theirs.pictures)
    else:
        copies = Copies(record(theirs)).among(ours.exact, ours.signatures, ours.names)
        if crowd and copies.any():
            copies &= Copies(record(theirs, crowd.identities)).among(ours.exact, ours.signatures, ours.names)
    return torch.from_numpy(copies | ((ours.groups != 0) & np.isin(ours.groups, theirs.groups)))
