"""Files and arrays as tensors of pixels: ``(images, height, width, channels)``, from 0 to 255."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from orthokit._core.errors import InputError
from orthokit.data.images._decode import Failure, as_seen, for_each_image, unreadable_error, upright_shape

Images = list[Path] | NDArray[Any]

_GREY = (0.299, 0.587, 0.114)  # Pillow's weights, so that arrays and files agree.
_CHUNK_ENTRIES, _CHUNK_FILES = 2**24, 512
_FILES_MEASURED = 1000


@dataclass(frozen=True)
class PixelFormat:
    """The size at which images are held."""

    height: int
    width: int
    channels: int
    white: float | None = 255.0
    """The value of white in arrays that are not uint8. None if they are on no usual scale."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image."""
        return self.height, self.width, self.channels


class Chunk(NamedTuple):
    """Some consecutive images, without those that could not be read."""

    pixels: Tensor
    rows: list[int]
    """Each image's position in the whole input."""
    files: list[Path] | None
    failures: list[Failure]


def channels_last(images: NDArray[Any], origin: str) -> NDArray[Any]:
    """Return a batch of images as ``(images, height, width, channels)``."""
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if (
        images.ndim != 4
        or images.shape[3] not in (1, 3)
        or not images.size
        or images.dtype.kind not in "biuf"
    ):
        raise InputError(
            f"{origin} is {images.dtype} of shape {images.shape}. Images must be numbers of shape (N, H, W), "
            "(N, H, W, C) or (N, C, H, W), with 1 or 3 channels and N above 0."
        )
    return images


def value_range(images: NDArray[Any], origin: str = "The array") -> tuple[float, float]:
    """Return the darkest and the brightest value that the images may hold."""
    darkest, brightest = (0, 255) if images.dtype == np.uint8 else (float(images.min()), float(images.max()))
    if not math.isfinite(brightest - darkest):
        raise InputError(f"{origin} holds NaN or infinity. Remove or fill in those images.")
    return darkest, brightest


def natural_format(images: Images) -> PixelFormat:
    """Return the images' median size, with colour if any has it. Of many files, a sample is opened."""
    if isinstance(images, list):
        shapes: list[tuple[int, int, int]] = []
        some = images[:: math.ceil(len(images) / _FILES_MEASURED)]
        for_each_image(some, lambda _, image: shapes.append(upright_shape(image)))
        # If none opens, any format will do for the decoding that then names them all.
        return median_format(shapes or [(1, 1, 1)])
    images = channels_last(images, "The array")
    darkest, brightest = value_range(images)
    # Standardised or 12-bit arrays, say, train as they are, but no file can be brought to their scale.
    white = next((top for top in (1.0, 255.0) if darkest >= 0 and top / 2 <= brightest <= top), None)
    _, height, width, channels = images.shape
    return PixelFormat(height, width, channels, white)


def median_format(shapes: list[tuple[int, int, int]]) -> PixelFormat:
    """Return the format that suits images of these shapes."""
    height, width, _ = np.median(shapes, 0)
    return PixelFormat(int(height), int(width), max(shape[2] for shape in shapes))


def pixel_chunks(images: Iterable[Path] | NDArray[Any], form: PixelFormat) -> Iterator[Chunk]:
    """Yield the images in one format: uint8 from files and bytes, and otherwise float32."""
    if form.white is None and (not isinstance(images, np.ndarray) or images.dtype == np.uint8):
        raise InputError(
            "The training arrays ran neither from 0 to 1 nor from 0 to 255, so files and uint8 arrays cannot "
            "be matched to them. Pass float arrays that are scaled as those were."
        )
    if isinstance(images, np.ndarray):
        return _array_chunks(channels_last(images, "The array"), form)
    return _file_chunks(iter(images), form)


def to_pixels(images: Images, form: PixelFormat) -> Tensor:
    """Return all the images in memory."""
    chunks = list(pixel_chunks(images, form))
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


def _file_chunks(files: Iterator[Path], form: PixelFormat) -> Iterator[Chunk]:
    size, start = min(_CHUNK_FILES, max(16, _CHUNK_ENTRIES // math.prod(form.shape))), 0
    while paths := list(islice(files, size)):
        pixels = np.empty((len(paths), *form.shape), np.uint8)

        def store(index: int, image: Image.Image, pixels: NDArray[Any] = pixels) -> None:
            pixels[index] = as_seen(image, *form.shape)

        failures = for_each_image(paths, store)
        read = [index for index in range(len(paths)) if index not in failures]
        yield Chunk(
            torch.from_numpy(pixels[read] if failures else pixels),
            [start + index for index in read],
            [paths[index] for index in read],
            list(failures.values()),
        )
        start += len(paths)


def _array_chunks(images: NDArray[Any], form: PixelFormat) -> Iterator[Chunk]:
    _, brightest = value_range(images)
    if images.dtype != np.uint8 and form.white is not None:
        too_dark = form.white > 1 >= brightest > 0 and images.dtype.kind in "fb"
        if too_dark or brightest > 8 * form.white:
            raise InputError(
                f"These images reach {brightest:g}, but the model's arrays have white at {form.white:g}. "
                "Scale them as the training images were, or pass uint8."
            )
    size = max(1, _CHUNK_ENTRIES // max(images[0].size, math.prod(form.shape)))
    for start in range(0, len(images), size):
        some = images[start : start + size]
        if some.dtype != np.uint8:
            some = some.astype(np.float32) * np.float32(255 / (form.white or 255))
        yield Chunk(resized(shared_tensor(some), form), list(range(start, start + len(some))), None, [])
