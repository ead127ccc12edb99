"""Hashes of images that do not depend on the type or the container that held them."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

_BLOCK_ENTRIES = 2**20
_KEY_LINES, _KEY_BYTES = 32, 4096


def hashes(contents: Iterable[Any]) -> Tensor:
    """Return a 64-bit hash of each buffer."""
    digests = b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return torch.from_numpy(np.frombuffer(digests, "<i8").copy())


def fingerprints(pixels: Tensor) -> Tensor:
    """Return a 64-bit hash of each image, the same for bytes and floats, and for grey and grey as RGB."""
    return hashes(_canonical(pixels.numpy()))


def array_keys(images: NDArray[Any]) -> list[int]:
    """Return the keys that rank images from 0 to 255 for a cut. They hash a few lines at full size."""
    step, count = _key_lines(images.shape[1])
    lines = images[:, step // 2 :: step, :, images.shape[3] // 2, None][:, :count]
    return [zlib.crc32(image.data) for image in _canonical(lines)]


def file_key(image: Image.Image, file: IO[bytes] | None) -> int:
    """Return the image's key as in an array. A JPEG is not decoded in full, so its bytes serve."""
    if file and image.format in ("JPEG", "MPO"):
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return zlib.crc32(file.read(_KEY_BYTES))
    step, count = _key_lines(image.height)
    if step > 1:
        image = image.resize(
            (image.width, count), Image.Resampling.NEAREST, (0, 0, image.width, count * step)
        )
    return zlib.crc32(image.tobytes("raw", "G") if image.mode == "RGB" else image.tobytes())


def whole_levels(images: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the images whose floats are bytes that were scaled, to within float16's precision."""
    whole = images.round().clip(0, 255)
    return (np.abs(images - whole) <= 1e-3 * whole).all((1, 2, 3))


def _key_lines(height: int) -> tuple[int, int]:
    step = max(1, height // _KEY_LINES)
    return step, height // step


def _canonical(images: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield each image as bytes if it holds bytes, and with one channel if it is grey."""
    size = max(1, _BLOCK_ENTRIES // max(1, images[:1].size))
    for start in range(0, len(images), size):
        block = images[start : start + size]
        grey = np.ones(len(block), bool)
        for channel in range(1, block.shape[3]):
            grey &= (block[..., channel] == block[..., 0]).all((1, 2))
        rounds = np.zeros(len(block), bool) if block.dtype == np.uint8 else whole_levels(block)
        for image, is_grey, is_whole in zip(block, grey.tolist(), rounds.tolist(), strict=True):
            image = image[..., 0] if is_grey else image
            yield np.ascontiguousarray(image.round().astype(np.uint8) if is_whole else image)
