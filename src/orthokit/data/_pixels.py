"""Files and arrays as one tensor of pixels: ``(images, height, width, channels)``, from 0 to 255."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from orthokit.data._decode import as_seen, for_each_image, upright_shape
from orthokit.errors import InputError

Images = list[Path] | NDArray[Any]

_GREY = (0.299, 0.587, 0.114)  # Pillow's weights, so that arrays and files agree.


@dataclass(frozen=True)
class PixelFormat:
    """The size at which images are held."""

    height: int
    width: int
    channels: int
    white: float | None = 255.0
    """The value of white in arrays that are not uint8. None if they are on no usual scale."""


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
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise InputError(f"{origin} holds NaN or infinity. Remove or fill in those images.")
    return images


def natural_format(images: Images) -> PixelFormat:
    """Return the images' median size, with colour if any has it."""
    if isinstance(images, list):
        try:
            shapes = np.array(for_each_image(images, lambda _, image: upright_shape(image)))
        except InputError:
            to_pixels(images, PixelFormat(1, 1, 1))  # This also names the files that are cut short.
            raise
        height, width, _ = np.median(shapes, 0)
        return PixelFormat(int(height), int(width), int(shapes[:, 2].max()))
    images = channels_last(images, "The array")
    darkest, brightest = (0, 255) if images.dtype == np.uint8 else (images.min(), images.max())
    # Standardised or 12-bit arrays, say, train as they are, but no file can be brought to their scale.
    white = next((top for top in (1.0, 255.0) if darkest >= 0 and top / 2 <= brightest <= top), None)
    _, height, width, channels = images.shape
    return PixelFormat(height, width, channels, white)


def to_pixels(images: Images, form: PixelFormat) -> Tensor:
    """Return the images in one format: uint8 from files and bytes, and otherwise float32."""
    if form.white is None and (isinstance(images, list) or images.dtype == np.uint8):
        raise InputError(
            "The training arrays ran neither from 0 to 1 nor from 0 to 255, so files and uint8 arrays cannot "
            "be matched to them. Pass float arrays that are scaled as those were."
        )
    if not isinstance(images, list):
        return _from_array(channels_last(images, "The array"), form)
    pixels = np.empty((len(images), form.height, form.width, form.channels), np.uint8)

    def store(index: int, image: Image.Image) -> None:
        pixels[index] = np.atleast_3d(np.asarray(as_seen(image, form.height, form.width, form.channels)))

    for_each_image(images, store)
    return torch.from_numpy(pixels)


def _from_array(images: NDArray[Any], form: PixelFormat) -> Tensor:
    if form.white is None:
        images = images.astype(np.float32)
    elif images.dtype != np.uint8:
        brightest = float(images.max())
        if (form.white > 1 >= brightest > 0 and images.dtype.kind in "fb") or brightest > 8 * form.white:
            raise InputError(
                f"These images reach {brightest:g}, but the model's arrays have white at {form.white:g}. "
                "Scale them as the training images were, or pass uint8."
            )
        images = images.astype(np.float32) * np.float32(255 / form.white)
    pixels = torch.from_numpy(np.require(images, requirements=["C", "W"]))
    if pixels.shape[3] > form.channels:
        grey = pixels.float() @ torch.tensor(_GREY)[:, None]
        pixels = grey if pixels.is_floating_point() else grey.round().byte()
    if pixels.shape[1:3] != (form.height, form.width):
        planes = interpolate(pixels.movedim(3, 1), (form.height, form.width), mode="bilinear", antialias=True)
        pixels = planes.movedim(1, 3)
    return pixels.expand(-1, -1, -1, form.channels).contiguous()
