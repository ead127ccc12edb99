"""Images that hold more than a screen shows: over 8 bits a value, or a page for each channel."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT, TiffImageFile

Range = tuple[float, float]

FULL_RANGE = (0.0, 65535.0)
_MOST_PAGES = 3
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def page_numbers(image: Image.Image) -> list[int]:
    """Return the pages of a TIFF that are channels, or none if it has one picture. Previews do not count."""
    if not (isinstance(image, TiffImageFile) and image.is_animated):
        return []
    size = image.size
    pages = {page.tell(): page.mode for page in each_page(image, range(image.n_frames)) if page.size == size}
    if len(pages) > _MOST_PAGES or (
        len(pages) > 1 and any(Image.getmodebands(m) > 1 for m in pages.values())
    ):
        raise ValueError(
            f"a TIFF of {len(pages):,} pages, but only up to {_MOST_PAGES} grey pages can be an image's "
            "channels; save the ones that matter"
        )
    return list(pages) if len(pages) > 1 else []


def each_page(image: Image.Image, numbers: range | list[int]) -> Iterator[Image.Image]:
    """Yield the image on each of those pages, and turn it back."""
    start = image.tell()
    try:
        for number in numbers:
            image.seek(number)
            yield image
    finally:
        image.seek(start)


def deep_values(image: Image.Image) -> NDArray[Any] | None:
    """Return ``(height, width, bands)`` values if they have over 8 bits, with the brightest highest."""
    if image.mode in ("RGB", "RGBA"):
        return _deep_colour(image)
    if image.mode != "F" and not image.mode.startswith("I"):
        return None
    values = np.asarray(image)[..., None]
    if image.mode == "F" and not np.isfinite(values).all():
        raise ValueError("holds NaN or infinity")
    if isinstance(image, TiffImageFile):
        bits = image.tag_v2[BITSPERSAMPLE][0]
        if bits == 32 and image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1:  # Pillow takes these for signed.
            values = values.view(np.uint32)
        if image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0:  # White is zero: Pillow minds up to 8 bits.
            values = -values if image.mode == "F" else 2**bits - 1 - values
    return values


def eight_bit(image: Image.Image, file_range: Range | None) -> Image.Image:
    """Return the image with that range of values brought to 0 to 255, or itself if it has 8 bits."""
    clear = image.info.get("transparency")
    if image.mode in ("RGB", "RGBA") and file_range is None and clear is None:
        return image  # Pillow's high bytes will do.
    if image.mode == "F" and file_range is None:
        raise ValueError("floating-point pixels have no fixed white, and the training images had none")
    if (values := deep_values(image)) is None:
        return image
    low, high = file_range or FULL_RANGE
    levels = (
        ((values[..., :3] - np.float64(low)) * (255 / (high - low))).clip(0, 255).round().astype(np.uint8)
    )
    if values.shape[2] == 4:
        levels = np.dstack([levels, (values[..., 3] >> 8).astype(np.uint8)])
    elif clear is not None:
        levels = np.dstack([levels, (values != clear).any(2) * np.uint8(255)])
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _deep_colour(image: Image.Image) -> NDArray[np.uint16] | None:
    """Pillow keeps only the high bytes of 16-bit colour. Told the other byte order, it keeps the low ones."""
    if not (isinstance(image, ImageFile.ImageFile) and image.format in ("PNG", "TIFF") and image.tile):
        return None
    settings: Any = image.tile[0].args
    layout = settings if isinstance(settings, str) else settings[0]
    bands, _, order = layout.partition(";")
    if bands != image.mode or order not in _OTHER_BYTE or image.fp is None:
        return None
    swapped, twin = f"{bands};{_OTHER_BYTE[order]}", Image.open(image.fp)
    twin.seek(image.tell())
    settings = swapped if isinstance(settings, str) else (swapped, *settings[1:])
    twin.tile = [tile._replace(args=settings) for tile in twin.tile]
    low = np.asarray(twin)
    return np.asarray(image).astype(np.uint16) << 8 | low
