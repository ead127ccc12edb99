"""Files and arrays as tensors of pixels: ``(images, height, width, channels)``, from 0 to 255."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from orthokit._core.errors import InputError
from orthokit.data.images._decode import Failure, ImageInput, for_each_image, unreadable_error
from orthokit.data.images._display import as_seen
from orthokit.data.images._format import PixelFormat, channels_last, value_range
from orthokit.data.images._hashes import array_keys, file_key, whole_levels

_GREY = (0.299, 0.587, 0.114)  # Pillow's weights, so that arrays and files agree.
_CHUNK_ENTRIES, _CHUNK_FILES = 2**24, 512


class Chunk(NamedTuple):
    """Some consecutive images, without those that could not be read."""

    pixels: Tensor
    rows: list[int]
    """Each image's position in the whole input."""
    inputs: list[ImageInput] | NDArray[Any]
    """The images as they were given."""
    failures: list[Failure]
    keys: list[int]
    """What ranks each image for a cut. Unlike its pixels, it is the same in every format."""

    @property
    def files(self) -> list[Path | None] | None:
        """Each image's path, if it has one. None for an array."""
        if isinstance(self.inputs, np.ndarray):
            return None
        return [item if isinstance(item, Path) else None for item in self.inputs]


def pixel_chunks(
    images: Iterable[ImageInput] | NDArray[Any], form: PixelFormat, *, check_first: bool = True
) -> Iterator[Chunk]:
    """Yield the images in one format: uint8 from files and bytes, and otherwise float32.

    Without ``check_first`` an array is read only once, and a wrong scale is refused after its last chunk.
    """
    if form.white is None and (not isinstance(images, np.ndarray) or images.dtype == np.uint8):
        raise InputError(
            "The training arrays ran neither from 0 to 1 nor from 0 to 255, so files and uint8 arrays cannot "
            "be matched to them. Pass float arrays that are scaled as those were."
        )
    if isinstance(images, np.ndarray):
        return _array_chunks(channels_last(images, "The array"), form, check_first)
    return file_chunks(images, form)


def to_pixels(images: Iterable[ImageInput] | NDArray[Any], form: PixelFormat) -> Tensor:
    """Return all the images in memory."""
    chunks = list(pixel_chunks(images, form, check_first=False))
    if failures := [failure for chunk in chunks for failure in chunk.failures]:
        raise unreadable_error(failures, skippable=False)
    return torch.cat([chunk.pixels for chunk in chunks])


def shared_tensor(array: NDArray[Any]) -> Tensor:
    """Return a tensor on the array's memory, which may be read-only: nothing writes to pixels."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(np.ascontiguousarray(array))


def resized(pixels: Tensor, form: PixelFormat) -> Tensor:
    """Return pixels at the format's size and channels, on their own scale."""
    if pixels.shape[3] > form.channels:
        grey = pixels.float() @ torch.tensor(_GREY)[:, None]
        pixels = grey if pixels.is_floating_point() else grey.round().byte()
    if pixels.shape[1:3] != (form.height, form.width):
        planes = interpolate(pixels.movedim(3, 1), (form.height, form.width), mode="bilinear", antialias=True)
        pixels = planes.movedim(1, 3)
    return pixels.expand(-1, -1, -1, form.channels).contiguous()


def file_chunks(
    images: Iterable[ImageInput],
    form: PixelFormat,
    decode: Callable[[Image.Image, PixelFormat], NDArray[np.uint8]] | None = None,
) -> Iterator[Chunk]:
    """Decode the images a few at a time, as a viewer shows them or else with ``decode``."""
    size, start = min(_CHUNK_FILES, max(16, _CHUNK_ENTRIES // math.prod(form.shape))), 0
    waiting = iter(images)

    def keep(index: int, image: Image.Image, file: IO[bytes] | None) -> None:
        if decode:
            pixels[index] = decode(image, form)
        else:
            pixels[index] = as_seen(image, *form.shape, form.file_range, draft=file is not None)
            keys[index] = file_key(image, file)

    while items := list(islice(waiting, size)):
        pixels, keys = np.empty((len(items), *form.shape), np.uint8), [0] * len(items)
        failures = for_each_image(items, keep, start)
        read = [index for index in range(len(items)) if index not in failures]
        yield Chunk(
            torch.from_numpy(pixels[read] if failures else pixels),
            [start + index for index in read],
            [items[index] for index in read],
            list(failures.values()),
            [keys[index] for index in read],
        )
        start += len(items)


def _array_chunks(images: NDArray[Any], form: PixelFormat, check_first: bool) -> Iterator[Chunk]:
    black, white = form.file_range or (0, form.white or 255)
    if (form.white or 0) > 1 and not form.file_range and _are_fractions(images):
        # As torchvision's ToTensor gives them, whatever the scale of the training images.
        white, form = 1, dataclasses.replace(form, white=1.0)
    ends: list[float] = []
    if check_first:
        _check_scale(*value_range(images), images.dtype, form)
    size = max(1, _CHUNK_ENTRIES // max(images[0].size, math.prod(form.shape)))
    for start in range(0, len(images), size):
        some = given = images[start : start + size]
        if not check_first:
            ends += value_range(some, start)
        if some.dtype != np.uint8:
            some = (some - np.float64(black) if black else some).astype(np.float32)
            some *= np.float32(255 / (white - black))
            some = some.clip(0, 255).round() if form.file_range else some
        rows = list(range(start, start + len(some)))
        yield Chunk(_resized_as_files(some, form), rows, given, [], array_keys(some))
    if not check_first:
        _check_scale(min(ends), max(ends), images.dtype, form)


def _resized_as_files(images: NDArray[Any], form: PixelFormat) -> Tensor:
    """Images that a file could hold go through Pillow, whose rounding torch does not quite match."""
    if images.shape[1:3] == form.shape[:2] and images.shape[3] <= form.channels:
        return resized(shared_tensor(images), form)
    whole = (
        np.ones(len(images), bool) if images.dtype == np.uint8 else whole_levels(images) & bool(form.white)
    )
    pixels = np.empty((len(images), *form.shape), images.dtype)
    for row in np.flatnonzero(whole):
        levels = images[row].round().astype(np.uint8, copy=False)
        pixels[row] = as_seen(
            Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0]), *form.shape
        )
    if not whole.all():
        pixels[~whole] = resized(shared_tensor(images[~whole]), form).numpy()
    return torch.from_numpy(pixels)


def _are_fractions(images: NDArray[Any]) -> bool:
    some = images[:64]
    if images.dtype.kind != "f" or some.max() > 1 or not ((some > 0) & (some < 1)).any():
        return False
    darkest, brightest = value_range(images)
    return 0 <= darkest <= brightest <= 1


def _check_scale(darkest: float, brightest: float, dtype: np.dtype[Any], form: PixelFormat) -> None:
    """Refuse values that are plainly on another scale. Noise and the overshoot of a filter pass."""
    if dtype == np.uint8:
        return
    fractions = dtype.kind in "fb"
    if form.file_range:
        low, high = form.file_range
        top = 255 if high > 1000 else 1 if high > 4 else -math.inf  # Of a usual scale that lies far below.
        wrong = brightest < low or darkest > high or 0 < brightest <= top or brightest > 10 * high - 9 * low
    elif form.white:
        low, high = 0, form.white
        centred = darkest < 0 and (darkest < -high / 4 or brightest < high / 4)
        wrong = centred or brightest > 1.5 * high or (fractions and high > 1 >= brightest > 0)
    elif form.array_range:
        low, high = form.array_range
        far = max(low - darkest, brightest - high) > 10 * (high - low)
        wrong = far or (fractions and high - low > 100 and 0 < max(brightest, -darkest) <= 4)
    else:
        return
    if wrong:
        raise InputError(
            f"These images run from {darkest:g} to {brightest:g}, but the training images had black at "
            f"{low:g} and white at {high:g}. Scale them as those were: the model standardises its own input."
        )
