"""An opened image as a viewer would show it."""

import functools
import io
import struct

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

from orthokit.data.images._depth import Range, each_page, eight_bit, page_numbers

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SMALLEST_DRAFT = 40  # A smaller one shows its coarser filter.


def upright_shape(image: Image.Image) -> tuple[int, int, int]:
    """Return the height, width and channels that the image shows."""
    # Asking a PNG for tags that its header lacks would decode all of it.
    turned = "exif" in image.info and _orientation(image) > 4
    width, height = image.size[::-1] if turned else image.size
    return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def as_seen(
    image: Image.Image,
    height: int,
    width: int,
    channels: int,
    file_range: Range | None = None,
    *,
    draft: bool = False,
) -> NDArray[np.uint8]:
    """Return the image upright, in 8-bit sRGB, on white where it is transparent, and stretched to a size.

    With ``draft``, a JPEG is shrunk in place as it is decoded, which is several times faster.
    """
    drafted = image.draft(None, (max(height, width, _SMALLEST_DRAFT),) * 2) if draft else None
    if (pages := page_numbers(image)) and channels == 3:
        planes = [eight_bit(page, file_range).convert("L") for page in each_page(image, pages)]
        shown = Image.merge("RGB", [*planes, Image.new("L", planes[0].size)][:3])
    else:
        shown = eight_bit(image, file_range)
    image.load()  # This turns a TIFF upright, and finds the tags at a PNG's end.
    orientation = _orientation(image)
    if shown.has_transparency_data:
        shown = _on_white(shown)
    profile = image.info.get("icc_profile") if shown.mode != "L" else None
    stored, wanted = "CMYK" if shown.mode == "CMYK" else "RGB", "L" if channels == 1 else "RGB"
    to_srgb = _to_srgb(profile, stored) if isinstance(profile, bytes) else None
    shown = _in_mode(shown, stored if to_srgb else "L" if shown.mode == "L" else wanted)
    size = (height, width) if orientation > 4 else (width, height)
    # A draft's last row and column may reach past the picture, which its box marks.
    shown = shown.resize(size, Image.Resampling.BILINEAR, drafted[1] if drafted else None)
    shown = _in_mode(to_srgb.apply(shown) if to_srgb else shown, wanted)
    return np.atleast_3d(np.asarray(shown.transpose(_TURNS[orientation]) if orientation > 1 else shown))


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _orientation(image: Image.Image) -> int:
    """Only this tag is read: ``exif_transpose`` writes all the others back, and fails on a mistyped one."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers ignore damaged tags.
        return 1
    return int(value) if value in _TURNS else 1


def _on_white(image: Image.Image) -> Image.Image:
    layer = _in_mode(image, "RGBA")
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
    # The first test is the quick one: it gives up at the second colour.
    if shown.getcolors(1) == [(image.width * image.height, (255,) * 4)] and not layer.getchannel(
        "A"
    ).getcolors(1):
        raise ValueError("a white drawing on transparency, which shows as blank; give it a dark background")
    return shown


@functools.lru_cache(32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the conversion, or None if the profile is sRGB already, damaged or for other channels."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode != "RGB":
        return transform
    colours = (np.indices((6, 6, 6)).T.reshape(36, 6, 3) * 51).astype(np.uint8)
    moved = np.abs(np.asarray(transform.apply(Image.fromarray(colours)), int) - colours).max()
    return transform if moved > 2 else None
