"""Labelled images from a torch ``Dataset``, read once."""

import dataclasses
import hashlib
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset

from orthokit._core.errors import InputError
from orthokit.data.images import (
    PixelFormat,
    as_seen,
    channels_last,
    median_format,
    natural_format,
    resized,
    shared_tensor,
    spool,
    upright_shape,
)
from orthokit.data.readers._arrays import as_array, read_arrays
from orthokit.data.readers._source import Source

_ITEMS_MEASURED = 32
_ITEMS_COMPARED = 1000  # Enough to meet a transform that is applied to one image in a hundred.
_LARGEST_HELD_SIDE = 512
_RANDOM = (
    "The Dataset gives a different image each time that an item is read. Its items are read only once, so a "
    "random transform would be frozen at its first draw. Take the random transforms out of it, and use "
    'ok.train(..., transform=f), where f is a function on float batches, or augment="photo".'
)


def read_dataset(dataset: Dataset[Any]) -> Source:
    """Read ``(image, label)`` items, whose images are PIL images, arrays or tensors."""
    with _random_states_kept() as has_drawn:
        return _read(dataset, has_drawn)


def _read(dataset: Dataset[Any], has_drawn: Callable[[], bool]) -> Source:
    items: Iterator[Any] = (
        iter(dataset)
        if isinstance(dataset, IterableDataset)
        else (dataset[index] for index in range(len(dataset)))  # type: ignore[arg-type]
    )
    first = list(islice(items, _ITEMS_MEASURED))
    if not first or not all(isinstance(item, tuple | list) and len(item) == 2 for item in first):
        raise InputError("The Dataset must have items, and each must be an (image, label) pair.")
    measured = first
    if not isinstance(dataset, IterableDataset):  # Its start may be all of one class.
        last = len(dataset) - 1  # type: ignore[arg-type]
        measured = [dataset[index] for index in np.linspace(0, last, len(first), dtype=int).tolist()]
        # A transform may have its own generator, so some items are compared even with no sign of a draw.
        for index in np.linspace(0, last, _ITEMS_COMPARED if has_drawn() else len(first), dtype=int).tolist():
            if _digest(dataset[index][0]) != _digest(dataset[index][0]):
                raise InputError(_RANDOM)
    form = median_format([_shape(image) for image, _ in measured])
    if (shrink := _LARGEST_HELD_SIDE / max(form.height, form.width)) < 1:
        height, width = (max(1, round(side * shrink)) for side in (form.height, form.width))
        form = dataclasses.replace(form, height=height, width=width)
    if deep := [
        image.copy() for image, _ in measured if isinstance(image, Image.Image) and image.mode[0] in "IF"
    ]:
        form = dataclasses.replace(form, file_range=natural_format(deep).file_range)  # type: ignore[arg-type]
    labels, dtype = [], _pixels(first[0][0], form).dtype

    def blocks() -> Iterator[NDArray[Any]]:
        for image, label in chain(first, items):
            labels.append(as_array(label, "A label of the Dataset"))
            if (pixels := _pixels(image, form)).dtype != dtype:
                raise InputError("The Dataset mixes bytes with other pixels. Give all images one type.")
            yield pixels

    images = spool(blocks())
    if isinstance(dataset, IterableDataset) and has_drawn():  # It may only shuffle, which is harmless.
        seen = {_digest(image[None]) for image in images}
        if any(_digest(_pixels(image, form)) not in seen for image, _ in islice(dataset, _ITEMS_COMPARED)):
            raise InputError(_RANDOM)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    # A target_transform may renumber the labels, and the names would then be wrong.
    names = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    source = read_arrays({"x_train": images, "y_train": labels, "classes": names}, "dataset", "the Dataset")
    return dataclasses.replace(source, file_range=form.file_range)


@contextmanager
def _random_states_kept() -> Iterator[Callable[[], bool]]:
    """Put the global generators back afterwards. Yield a test of whether any has been drawn from."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()

    def has_drawn() -> bool:
        same_numpy = pickle.dumps(np.random.get_state(legacy=False)) == pickle.dumps(numpy)
        return not (same_numpy and random.getstate() == python and torch.get_rng_state().equal(pytorch))

    try:
        yield has_drawn
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)


def _digest(image: Any) -> bytes:
    array = (
        np.asarray(image) if isinstance(image, Image.Image) else as_array(image, "An image of the Dataset")
    )
    return hashlib.blake2b(repr(array.shape).encode() + array.tobytes(), digest_size=16).digest()


def _shape(image: Any) -> tuple[int, int, int]:
    return upright_shape(image) if isinstance(image, Image.Image) else _batch_of_one(image).shape[1:]


def _pixels(image: Any, form: PixelFormat) -> NDArray[Any]:
    if isinstance(image, Image.Image):
        return as_seen(image.copy(), *form.shape, form.file_range)[None]
    array = _batch_of_one(image)
    return resized(
        shared_tensor(array.astype(np.uint8 if array.dtype == np.uint8 else np.float32)), form
    ).numpy()


def _batch_of_one(image: Any) -> NDArray[Any]:
    origin = "An image of the Dataset"
    return channels_last(as_array(image, origin)[None], origin)
