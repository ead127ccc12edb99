"""The size, channels and range of values that suit a set of images."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from orthokit._core.errors import InputError
from orthokit.data.images._decode import for_each_image
from orthokit.data.images._depth import FULL_RANGE, Range, deep_values, each_page, page_numbers
from orthokit.data.images._display import upright_shape

Images = list[Path] | NDArray[Any]

_FILES_MEASURED, _FILES_DECODED = 1000, 200
_BLOCK_ENTRIES = 2**18
_HOT_PIXELS = 1e-4  # The fraction of a file's values, at each end, that may lie outside its range.


@dataclass(frozen=True)
class PixelFormat:
    """The size at which images are held, and the scale of their values."""

    height: int
    width: int
    channels: int
    white: float | None = 255.0
    """The value of white in arrays that are not uint8. None if they are on no usual scale."""
    file_range: Range | None = None
    """Black and white in files of over 8 bits, and in arrays of their values. None is 0 and 65535."""
    array_range: Range | None = None
    """The lowest and highest value of training arrays that are on no usual scale."""

    def __post_init__(self) -> None:
        for name in ("file_range", "array_range"):  # JSON gives them back as lists.
            if (ends := getattr(self, name)) is not None:
                low, high = map(float, ends)
                if not 0 < high - low < math.inf:
                    raise InputError(f"{name} must run from a number to a higher one, not {ends}.")
                object.__setattr__(self, name, (low, high))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image."""
        return self.height, self.width, self.channels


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


def value_range(images: NDArray[Any], start: int = 0) -> Range:
    """Return the darkest and the brightest value that the images may hold. ``start`` images came before."""
    if images.dtype == np.uint8:
        return 0, 255
    ends, size = [], max(1, _BLOCK_ENTRIES // images[0].size)
    for first in range(0, len(images), size):  # A block is read once, and is then in the processor's cache.
        block = images[first : first + size]
        ends += [float(block.min()), float(block.max())]
        if not math.isfinite(ends[-1] - ends[-2]):
            number = start + first + np.isfinite(block).all((1, 2, 3)).argmin()
            raise InputError(f"Image {number} of the array holds NaN or infinity. Remove it, or fill it in.")
    return min(ends), max(ends)


def natural_format(images: Images, *, legacy: bool = False) -> PixelFormat:
    """Return the images' median size and range, with colour if any has it. Of many files, some are read.

    With ``legacy``, ranges and pages are ignored, as they were by version 0.2.0.
    """
    if isinstance(images, list):
        return _file_format(images, legacy)
    images = channels_last(images, "The array")
    darkest, brightest = value_range(images)
    # Standardised or 12-bit arrays, say, train as they are, but no file can be brought to their scale.
    white = next((top for top in (1.0, 255.0) if darkest >= 0 and top / 2 <= brightest <= top), None)
    own_range = None if white or legacy or darkest == brightest else (darkest, brightest)
    _, height, width, channels = images.shape
    return PixelFormat(height, width, channels, white, array_range=own_range)


def median_format(shapes: list[tuple[int, int, int]]) -> PixelFormat:
    """Return the format that suits images of these shapes."""
    height, width, _ = np.median(shapes, 0)
    return PixelFormat(int(height), int(width), max(shape[2] for shape in shapes))


def _file_format(files: list[Path], legacy: bool) -> PixelFormat:
    shapes: list[tuple[int, int, int]] = []
    ranges: list[Range] = []
    some = files[:: math.ceil(len(files) / _FILES_MEASURED)]
    step = math.ceil(len(some) / _FILES_DECODED)

    def measure(index: int, image: Image.Image, _: IO[bytes] | None) -> None:
        height, width, channels = upright_shape(image)
        pages = [] if legacy else page_numbers(image)
        shapes.append((height, width, 3 if pages else channels))
        if not legacy and index % step == 0:
            for page in each_page(image, pages) if pages else [image]:
                ranges.extend(_own_range(page))

    for_each_image(some, measure)
    # If none opens, any format will do for the decoding that then names them all.
    form = median_format(shapes or [(1, 1, 1)])
    if not ranges:
        return form
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    return dataclasses.replace(form, file_range=_file_range(low, high))


def _own_range(image: Image.Image) -> list[Range]:
    if (values := deep_values(image)) is None:
        return []
    values = values[..., :3]
    if (clear := image.info.get("transparency")) is not None:
        values = values[(values != clear).any(2)]
    stray = int(values.size * _HOT_PIXELS)
    ordered = np.partition(values, (stray, values.size - 1 - stray), axis=None)
    return [(float(ordered[stray]), float(ordered[-1 - stray]))]


def _file_range(low: float, high: float) -> Range:
    """Files that use most of 16 bits are shown as viewers show them, and so agree with 8-bit copies."""
    fills = low >= 0 and high <= FULL_RANGE[1] < 2 * (high - low)
    return FULL_RANGE if fills or low == high else (low, high)
