"""The pixels, fingerprints and cut of version 0.2.0, which its run folders and comparisons refer to."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from orthokit.data.images import (
    Chunk,
    ImageInput,
    PixelFormat,
    Stored,
    channels_last,
    file_chunks,
    gathered,
    hashes,
    resized,
    shared_tensor,
)
from orthokit.data.readers import cut

_CHUNK_ENTRIES = 2**24


def legacy_store(images: Sequence[ImageInput] | NDArray[Any], form: PixelFormat) -> Stored:
    """Decode the images, with no cache."""
    if isinstance(images, np.ndarray):
        return gathered(_array_chunks(channels_last(images, "The array"), form))
    return gathered(file_chunks(images, form, _as_seen))


def legacy_fingerprints(pixels: Tensor) -> Tensor:
    """Hash each image's bytes, whatever their type."""
    return hashes(image.data for image in pixels.contiguous().numpy())


def legacy_held_out(prints: NDArray[Any], labels: NDArray[Any], fraction: float) -> NDArray[np.bool_]:
    """Mark that fraction of each class's different images, by their positions."""
    originals = np.sort(np.unique(prints, return_index=True)[1])
    held = np.isin(prints, prints[originals[cut(labels[originals], fraction)[1]]])
    return held & ~np.isin(prints, prints[~np.isin(labels, labels[~held])])


def legacy_matches(chunk: Chunk, form: PixelFormat, known: Tensor) -> Tensor:
    """Mark the images with a known fingerprint, as bytes or as the floats that either usual scale gave."""
    found = torch.zeros(len(chunk.rows), dtype=torch.bool)
    if chunk.rows:
        old = legacy_store(chunk.inputs, form)
        whole = old.pixels.float().round()
        for pixels in (old.pixels, whole.byte(), whole, whole / 255 * 255):
            found[old.read] |= torch.isin(legacy_fingerprints(pixels), known)
    return found


def _as_seen(image: Image.Image, form: PixelFormat) -> NDArray[np.uint8]:
    if image.mode == "F" or image.format == "HEIF":
        raise ValueError("not read by the version that started this run")
    image.draft(None, (max(form.height, form.width),) * 2)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if form.channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(image.resize((form.width, form.height), Image.Resampling.BILINEAR)))


def _array_chunks(images: NDArray[Any], form: PixelFormat) -> Iterator[Chunk]:
    size = max(1, _CHUNK_ENTRIES // max(images[0].size, int(np.prod(form.shape))))
    for start in range(0, len(images), size):
        some = given = images[start : start + size]
        if some.dtype != np.uint8:
            some = some.astype(np.float32) * np.float32(255 / (form.white or 255))
        rows = list(range(start, start + len(some)))
        yield Chunk(resized(shared_tensor(some), form), rows, given, [], [0] * len(rows))
