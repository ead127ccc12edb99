"""Labelled images as they were found, before any decoding."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthokit._core.errors import InputError
from orthokit._core.limits import MOST_CLASSES
from orthokit.data.images import Images

Filed = dict[tuple[str, Path], list[str]]
"""The names of the files that each class has in each folder."""


@dataclass(frozen=True)
class Part:
    """Some images, and for each the index of its class."""

    images: Images
    labels: NDArray[Any]
    groups: NDArray[Any] | None = None
    """Each image's group, such as its patient or video, as text. A cut keeps a group on one side."""


@dataclass(frozen=True)
class Source:
    """The parts that the data came in, named ``train``, ``val`` or ``test``. Unsplit is ``train``."""

    name: str
    classes: list[str]
    parts: dict[str, Part]
    mirrors: bool = False
    """Whether a mirror image is known to keep its class."""
    white: float | None = None
    """The value of white in its arrays, if their range would not tell."""
    file_range: tuple[float, float] | None = None
    """Black and white in the pictures of over 8 bits that its arrays were made from."""
    skipped: Sequence[Path] = ()
    """Files that are not used, other than the litter of operating systems."""
    place: Path | None = None
    """The folder or table that lists its files."""
    reading: str = ""
    """One line that says how the data was read."""
    group_column: str = ""
    """How a message names the column that gave the groups."""

    @property
    def training(self) -> Part:
        """The training part, which must be there."""
        if "train" not in self.parts:
            raise InputError(f"{self.name} has no training split, only {' and '.join(self.parts)}.")
        return self.parts["train"]

    def spelt_as(self, known: Sequence[str]) -> "Source":
        """Return the source with each class that differs from a known one only in case under that name."""
        spare = {name.casefold(): name for name in sorted(set(known) - set(self.classes))}
        exact = set(known)
        classes = [name if name in exact else spare.pop(name.casefold(), name) for name in self.classes]
        return dataclasses.replace(self, classes=classes)

    def __post_init__(self) -> None:
        if len(self.classes) > MOST_CLASSES:
            raise InputError(
                f"{self.name} has {len(self.classes):,} classes, and the limit is {MOST_CLASSES:,}. "
                "Check that the labels are classes, and not ids."
            )


def source_of_files(
    place: Path,
    files: dict[str, Filed],
    skipped: Sequence[Path] = (),
    groups: dict[Path, str] | None = None,
) -> Source:
    """Return a source from each split's files. Their order has no effect."""
    classes = sorted({composed(label) for filed in files.values() for label, _ in filed})
    index = {name: number for number, name in enumerate(classes)}
    parts = {}
    for split, filed in files.items():
        # As a walk meets them: a folder's own files come before those of its folders.
        ordered: dict[tuple[int, Path], list[str]] = {}
        for label, folder in sorted(filed, key=lambda pair: (index[composed(pair[0])], pair[1].parts)):
            ordered.setdefault((index[composed(label)], folder), []).extend(filed[label, folder])
        images = [folder / name for (_, folder), names in ordered.items() for name in sorted(names)]
        labels = np.repeat([number for number, _ in ordered], [len(names) for names in ordered.values()])
        parts[split] = Part(images, labels, np.array([groups[path] for path in images]) if groups else None)
    place = place.resolve()
    return Source(place.name if place.is_dir() else place.stem, classes, parts, skipped=skipped, place=place)


def composed(name: str) -> str:
    """Return a name with whole accents, so that a class keeps it on macOS, which writes them apart."""
    return unicodedata.normalize("NFC", name)


def cut(labels: NDArray[Any], share: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows to keep and the rows to hold out: that share of each class, and never all of it.

    The cut does not depend on the run's seed, so runs on the same data are tested on the same images.
    scikit-learn's stratified split is no use here, as it refuses a class with one image.
    """
    order = np.random.RandomState(0).permutation(len(labels))  # This generator's stream never changes.
    order = order[np.argsort(labels[order], kind="stable")]
    rank = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    counts = np.bincount(labels)
    held = rank < np.minimum(np.floor(counts * share + 0.5), counts - 1)[labels[order]]
    return np.sort(order[~held]), np.sort(order[held])


def in_two_classes(parts: Iterable[tuple[Any, Any, Any]]) -> list[Any]:
    """Return the images whose picture also has another label, from each part's names, hashes and labels."""
    names, hashes, labels = map(np.concatenate, zip(*parts, strict=True))
    _, first, picture = np.unique(hashes, return_index=True, return_inverse=True)
    return list(names[np.isin(picture, picture[labels != labels[first][picture]])].tolist())
