"""From a source to its three splits."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from orthokit._core.errors import InputError
from orthokit.data._cuts import held_out
from orthokit.data._dataset import Dataset, Split
from orthokit.data._identities import identify
from orthokit.data._legacy import legacy_fingerprints, legacy_held_out, legacy_store
from orthokit.data.images import PixelFormat, Stored, store, unreadable_error
from orthokit.data.readers import Part, Source

# More held-out images than these would cost training more than they add to the measurement.
_HELD_OUT = {"test": (0.2, 10_000), "val": (0.1, 2_000)}
_BATCH_ENTRIES = 2**24


def decode_splits(
    source: Source,
    form: PixelFormat,
    *,
    validation: float | None = None,
    cut_test: bool = True,
    known_classes: Collection[str] = (),
    skip_unreadable: bool = False,
    progress: bool = False,
    legacy: bool = False,
) -> Dataset:
    """Decode every image, and cut a missing test or validation split from the training images.

    ``known_classes`` have been learnt already, and need no training images.
    ``legacy`` gives the pixels, fingerprints and cut of version 0.2.0, to resume what that started.
    """
    _check_classes(source, source.training.labels, known_classes)
    stored = {
        name: legacy_store(part.images, form) if legacy else store(part.images, form, progress=progress)
        for name, part in source.parts.items()
    }
    failures = [failure for found in stored.values() for failure in found.failures]
    if failures and not (skip_unreadable and stored["train"].read):
        raise unreadable_error(failures)
    splits = {name: _split(name, source.parts[name], found) for name, found in stored.items()}
    if legacy:
        for name, split in splits.items():
            splits[name] = dataclasses.replace(split, fingerprints=legacy_fingerprints(split.store))
    for name, (fraction, most) in _HELD_OUT.items():
        if name not in splits:
            train, asked = splits["train"], validation if name == "val" else None if cut_test else 0
            fraction = min(fraction, most / len(train)) if asked is None else asked
            if legacy:
                held = legacy_held_out(train.fingerprints.numpy(), train.labels.numpy(), fraction)
            else:
                held = held_out(train.identities.families, train.labels.numpy(), fraction)
            splits["train"], splits[name] = train.take(~held), train.take(held)
    _check_classes(source, splits["train"].labels.numpy(), known_classes)
    families = np.union1d(splits["train"].identities.families, splits["val"].identities.families)
    # Cross-validation needs a class with two different pictures.
    if not (splits["test"] or known_classes or (not cut_test and len(families) > len(source.classes))):
        fix = "Give a class 3 different ones."
        if source.group_column:
            fix += (
                f" The groups come from column {source.group_column}: name another with --group COLUMN, or "
                "use --group none if its images may be parted."
            )
        raise InputError(
            f"{source.name} has too few images to keep any for testing: counting the copies of a picture, or "
            f"a group, as one, it has {len(families):,}. {fix}"
        )
    return Dataset(source.classes, **splits, unreadable=failures)


def whole_split(source: Source, name: str, form: PixelFormat) -> Split:
    """Decode one of a source's parts as it is."""
    found = store(source.parts[name].images, form, progress=False)
    if found.failures:
        raise unreadable_error(found.failures, skippable=False)
    return _split(name, source.parts[name], found)


def check_not_signals(source: Source) -> None:
    """Refuse arrays that are a few long rows, such as an ECG's leads, which resizing would destroy."""
    for part in source.parts.values():
        if isinstance(part.images, np.ndarray):
            height, width = part.images.shape[1:3]
            short, long = sorted((height, width))
            if long >= (8 if short <= 16 else 32) * short:
                raise InputError(
                    f"{source.name} holds arrays of {height}×{width}, which are signals and not images. "
                    "Train a 1-D network on them, as examples/signals.py does. If they are pictures, "
                    "save them as image files."
                )


def _split(name: str, part: Part, found: Stored) -> Split:
    files = [part.images[row] for row in found.read] if isinstance(part.images, list) else None
    origins = np.array(found.read) if files is None else np.fromiter(files, object)
    labels = torch.as_tensor(part.labels[found.read]).long()
    size = max(1, _BATCH_ENTRIES // math.prod(found.pixels.shape[1:]))
    batches = (found.pixels.index_select(0, rows) for rows in found.rows.split(size))
    groups = None if part.groups is None else part.groups[found.read]
    identities = identify(batches, found.fingerprints.numpy(), found.keys.numpy(), files, groups)
    return Split(found.pixels, found.rows, labels, found.fingerprints, origins, identities, name)


def _check_classes(source: Source, training_labels: NDArray[Any], known: Collection[str]) -> None:
    trained = set(training_labels.tolist())
    if len(trained) < 2 and not known:
        raise InputError(
            f"{source.name} has training images of one class only, {source.classes[trained.pop()]!r}. "
            "A classifier needs at least two."
        )
    if untrained := [
        name for index, name in enumerate(source.classes) if index not in trained and name not in known
    ]:
        raise InputError(
            f"{source.name} has no training images of {untrained[:10]}, which its other splits hold. "
            "Add some, or check that the names are spelt alike."
        )
