"""Image files, read as a viewer would show them."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from orthokit._core.errors import InputError
from orthokit._core.limits import MOST_PIXELS

Failure = tuple[Path, str]
"""A file that cannot be read, and the reason."""

_THREADS = min(16, os.cpu_count() or 1)
_limit_lock = threading.Lock()


def for_each_image(paths: Sequence[Path], read: Callable[[int, Image.Image], None]) -> dict[int, Failure]:
    """Call ``read(index, opened_image)`` on several threads. Return each unreadable file with the reason."""
    failures: dict[int, str] = {}
    waiting = iter(range(len(paths)))

    def work(_: int) -> None:
        for index in waiting:
            try:
                # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
                with paths[index].open("rb") as file, Image.open(file) as image:
                    if image.width * image.height > MOST_PIXELS:
                        raise Image.DecompressionBombError
                    read(index, image)
            except UnidentifiedImageError:
                failures[index] = "not an image in a format that Pillow reads"
            except Image.DecompressionBombError:
                failures[index] = f"larger than the limit of {MOST_PIXELS:,} pixels"
            except (OSError, ValueError, SyntaxError, EOFError) as error:
                failures[index] = getattr(error, "strerror", None) or str(error)

    with _our_pixel_limit(), ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))
    return {index: (paths[index], failures[index]) for index in sorted(failures)}


def unreadable_error(failures: Iterable[Failure], *, skippable: bool = True) -> InputError:
    """Return the error that names every unreadable file."""
    lines = [f"\n  {file}: {reason}" for file, reason in failures]
    advice = "Repair or remove them" + ", or pass --skip-unreadable" * skippable
    return InputError(f"Cannot read {len(lines):,} of the images. {advice}:{''.join(lines)}")


@contextmanager
def _our_pixel_limit() -> Iterator[None]:
    """Pillow's own limit, which can only be set globally, refuses the photos of some phones."""
    with _limit_lock:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MOST_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


def upright_shape(image: Image.Image) -> tuple[int, int, int]:
    """Return the height, width and channels that the image shows."""
    # Asking a PNG for tags that its header lacks would decode all of it.
    turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    width, height = image.size[::-1] if turned else image.size
    return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def as_seen(image: Image.Image, height: int, width: int, channels: int) -> np.ndarray:
    """Return the image upright, in 8 bits, on white where it is transparent, and stretched to a size."""
    # A JPEG decodes several times faster at a fraction of its size.
    image.draft(None, (max(height, width),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed white; put them in an .npz file")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = image.convert(mode)
    return np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
