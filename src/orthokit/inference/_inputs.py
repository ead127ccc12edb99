"""Whatever a caller has in memory or on disk, as runs of images that decode together."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from orthokit._core.errors import InputError, some
from orthokit._core.files import log
from orthokit.data import ImageInput, PixelFormat, described_format, list_images, to_pixels

_One = str | PathLike[str] | bytes | bytearray | memoryview | Image.Image | NDArray[Any] | Tensor
Inputs = _One | Iterable[_One]
_NAMED = 5


def image_runs(images: Inputs, form: PixelFormat) -> list[list[ImageInput] | NDArray[Any]]:
    """Return the images in order, as lists of files and batches of arrays."""
    alone = isinstance(images, str | PathLike | bytes | bytearray | memoryview | np.ndarray | Tensor)
    if alone or hasattr(images, "read") or not isinstance(images, Iterable):
        items = list(_images_in(images, form, alone=True))
    else:
        items = [image for item in images for image in _images_in(item, form, alone=False)]
    if not items:
        raise InputError("Give at least one image file or folder.")
    runs = itertools.groupby(
        items, lambda item: isinstance(item, np.ndarray) and (item.shape[1:], item.dtype)
    )
    return [_joined(list(run)) if is_array else list(run) for is_array, run in runs]


def export_input(images: Inputs, description: str | Mapping[str, Any]) -> NDArray[np.float32]:
    """Return images as an exported model takes them, read exactly as ``predict`` reads them.

    Args:
        images: Anything that ``predict`` takes.
        description: The export's ``input`` metadata.

    >>> export_input(Image.new("RGBA", (9, 9)), '{"shape": ["batch", 1, 1, 2], "scale": "0 to 1"}').tolist()
    [[[[1.0, 1.0]]]]
    """
    form = described_format(description)
    pixels = torch.cat([to_pixels(run, form).float() for run in image_runs(images, form)])
    return (pixels.movedim(3, 1) / (255 if form.white else 1)).contiguous().numpy()


def _joined(batches: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(batches) if len(batches) > 1 else batches[0]


def _images_in(item: Any, form: PixelFormat, *, alone: bool) -> Iterator[Any]:
    if isinstance(item, str | PathLike):
        yield from _files(Path(item).expanduser())
    elif isinstance(item, Image.Image):
        yield item
    elif isinstance(item, bytes | bytearray | memoryview):
        yield bytes(item)
    elif hasattr(item, "read") and isinstance(contents := item.read(), bytes):
        yield contents
    elif isinstance(item, np.ndarray | Tensor):
        yield from _arrays(item, form, alone=alone)
    else:
        raise InputError(
            f"An image is a path, a PIL image, bytes, an array or a tensor, not {type(item).__name__}."
        )


def _arrays(item: NDArray[Any] | Tensor, form: PixelFormat, *, alone: bool) -> Iterator[Any]:
    """A list's item with three axes is one image. Alone it may be several grey ones."""
    if isinstance(item, Tensor):
        array = (item.float() if item.is_floating_point() and item.itemsize < 4 else item).numpy(force=True)
    else:
        array = item
    is_one = array.ndim == 2 or (array.ndim == 3 and not alone)
    if array.ndim == 3 and alone:
        channels_last, channels_first = array.shape[2] <= 4, form.channels == 3 == len(array)
        narrow = min(form.height, form.width) <= 4
        if (channels_last and narrow) or (channels_first and not channels_last and array is item):
            raise InputError(
                f"An array of shape {array.shape} could be one image or several. Put one image in a list, "
                "or give several grey ones as images[..., None]."
            )
        is_one = channels_last or channels_first
    if is_one and array.dtype == np.uint8 and array.size and array.shape[2:] in ((), (3,), (4,)):
        yield Image.fromarray(array)  # As files, images of different sizes share a batch.
    else:
        yield array[None] if is_one else array


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    images, others = list_images(path)
    if not images:
        raise InputError(f"{path} holds no images.")
    if others:
        log(f"Files left out, as they are not images: {len(others):,} ({some(others, _NAMED)})")
    return images
