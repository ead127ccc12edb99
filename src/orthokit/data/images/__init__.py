"""From a file or an array to pixels: decoding, the cache and augmentation."""

from orthokit.data.images._batches import Augmentation, Normaliser, batch_count, epoch_draws, read_ahead
from orthokit.data.images._decode import Failure, as_seen, unreadable_error, upright_shape
from orthokit.data.images._pixels import (
    Chunk,
    Images,
    PixelFormat,
    channels_last,
    median_format,
    natural_format,
    pixel_chunks,
    resized,
    shared_tensor,
    to_pixels,
    value_range,
)
from orthokit.data.images._store import fingerprints, spool, store

__all__ = [
    "Augmentation",
    "Chunk",
    "Failure",
    "Images",
    "Normaliser",
    "PixelFormat",
    "as_seen",
    "batch_count",
    "channels_last",
    "epoch_draws",
    "fingerprints",
    "median_format",
    "natural_format",
    "pixel_chunks",
    "read_ahead",
    "resized",
    "shared_tensor",
    "spool",
    "store",
    "to_pixels",
    "unreadable_error",
    "upright_shape",
    "value_range",
]
