"""Image files, read as a viewer would show them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from orthokit.errors import InputError

Result = TypeVar("Result")


def for_each_image(paths: Sequence[Path], read: Callable[[int, Image.Image], Result]) -> list[Result]:
    """Call ``read(index, opened_image)`` on several threads. If files fail, raise with every name."""
    failures: dict[int, str] = {}

    def read_some(indices: range) -> list[Result]:
        results = []
        for index in indices:
            try:
                # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
                with paths[index].open("rb") as file, Image.open(file) as image:
                    results.append(read(index, image))
            except UnidentifiedImageError:
                failures[index] = f"\n  {paths[index]}: not an image in a format that Pillow reads"
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                failures[index] = f"\n  {paths[index]}: {error}"
        return results

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        chunks = list(pool.map(read_some, (range(len(paths))[i : i + 16] for i in range(0, len(paths), 16))))
    if failures:
        listing = "".join(failures[index] for index in sorted(failures))
        raise InputError(f"Cannot read {len(failures)} of the images. Repair or remove them:{listing}")
    return [result for chunk in chunks for result in chunk]


def upright_shape(image: Image.Image) -> tuple[int, int, int]:
    """Return the height, width and channels that the image shows."""
    # Asking a PNG for tags that its header lacks would decode all of it.
    turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    width, height = image.size[::-1] if turned else image.size
    return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def as_seen(image: Image.Image, height: int, width: int, channels: int) -> Image.Image:
    """Return the image upright, in 8 bits, on white where it is transparent, and stretched to a size."""
    # A JPEG decodes several times faster at a fraction of its size.
    image.draft(None, (max(height, width),) * 2)
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed white; put them in an .npz file")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
