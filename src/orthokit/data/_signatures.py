"""A 256-bit signature of what an image looks like, which re-encoding, resizing and brightness leave alone.

Each bit is the sign of a fixed random mix of the image's low frequencies (Charikar's SimHash), so the
number of bits in which two signatures differ measures the angle between two images. Run folders store
signatures: a change to anything here makes those records useless.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

BITS = 256

# An image is compared with another in several views: turned by each of these degrees, and lastly mirrored.
_TURNS = (0, -4, 4, -8, 8, 0)
_SIDE = 16
_LUMA_BAND, _CHROMA_BAND = 12, 4
_LUMA_CHROMA = np.array([[0.299, 0.587, 0.114], [0.5, -0.5, 0], [-0.25, -0.25, 0.5]])
_BLOCK_ENTRIES = 2**20


def signatures(pixels: Tensor) -> NDArray[np.uint64]:
    """Return ``(images, views, 4)`` words. They are zero for an image too flat or too small to compare."""
    count, height, width, channels = pixels.shape
    found = np.zeros((count, len(_TURNS), BITS // 64), np.uint64)
    if min(height, width) < _LUMA_BAND:  # Different 8×8 digits can be as alike as a photo and its JPEG.
        return found
    step = max(1, _BLOCK_ENTRIES // max(height * width * channels, len(_TURNS) * BITS))
    for start in range(0, count, step):
        planes = _thumbnails(pixels[start : start + step].numpy(force=True))
        bands = zip(planes, (_LUMA_BAND, _CHROMA_BAND, _CHROMA_BAND), strict=False)
        waves = np.concatenate(
            [(plane @ _waves(band)).reshape(len(plane), len(_TURNS), -1) for plane, band in bands], 2
        )
        mixes = waves.reshape(-1, waves.shape[2]) @ _mixing()[: waves.shape[2]]
        words = np.packbits(mixes > 0).view("<u8").reshape(-1, *found.shape[1:])
        flat = np.abs(waves[:, 0]).max(1) <= 1e-4 * np.abs(planes[0]).max(1)
        found[start : start + step][~flat] = words[~flat]
    return found


def _thumbnails(pixels: NDArray[Any]) -> NDArray[np.float64]:
    """Return ``(planes, images, _SIDE**2)``: brightness, and for colour two differences that grey lacks."""
    count, height, width, channels = pixels.shape
    # Sums of bytes are exact in float32, and the rest is float64, so every machine finds the same bits.
    lines = _overlaps(height) @ pixels.reshape(count, height, -1).astype(np.float32)
    columns = lines.reshape(-1, width, channels).transpose(2, 0, 1).astype(np.float64, order="C")
    planes = (columns @ _overlaps(width).T.astype(np.float64)).reshape(channels, count, -1)
    return planes if channels == 1 else np.tensordot(_LUMA_CHROMA, planes, 1)


def _overlaps(length: int) -> NDArray[np.float32]:
    """Return how much of each of a line's pixels falls in each of the thumbnail's, in whole numbers."""
    starts, edges = np.arange(length) * _SIDE, np.arange(_SIDE)[:, None] * length
    return (np.minimum(starts + _SIDE, edges + length) - np.maximum(starts, edges)).clip(0).astype(np.float32)


@functools.cache
def _waves(band: int) -> NDArray[np.float64]:
    """Return cosines of each view as columns. They fade towards the corners, which a turn fills or crops."""
    y, x = (np.indices((_SIDE, _SIDE)).reshape(2, -1, 1, 1) + 0.5) / _SIDE - 0.5
    window = np.cos(np.pi / 2 * np.minimum(np.hypot(x, y) / 0.52, 1) ** 2)
    u, v = np.array([(u, v) for u in range(band) for v in range(band) if 0 < u * u + v * v < band**2]).T
    angles = np.radians(_TURNS)[:, None]
    across, down = x * np.cos(angles) - y * np.sin(angles), x * np.sin(angles) + y * np.cos(angles)
    across[:, -1] *= -1
    waves = np.cos(np.pi * u * (across + 0.5)) * np.cos(np.pi * v * (down + 0.5))
    waves -= (waves * window).sum(0) / window.sum()
    # A photo's amplitude falls with frequency, and the lowest few would otherwise decide every bit.
    return (waves * window * np.hypot(u, v)).reshape(_SIDE**2, -1)


@functools.cache
def _mixing() -> NDArray[np.float64]:
    # This generator's stream never changes.
    return np.random.RandomState(0).standard_normal((_LUMA_BAND**2 + 2 * _CHROMA_BAND**2, BITS))
