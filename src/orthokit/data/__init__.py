"""Reading labelled images, holding them as tensors, and making batches."""

from orthokit.data._splits import Dataset, Split, decode_splits, whole_split
from orthokit.data.images import (
    Augmentation,
    Chunk,
    Images,
    Normaliser,
    PixelFormat,
    batch_count,
    epoch_draws,
    fingerprints,
    natural_format,
    pixel_chunks,
    read_ahead,
    to_pixels,
    unreadable_error,
)
from orthokit.data.readers import Data, Part, Source, cut, image_files, list_images, open_source

__all__ = [
    "Augmentation",
    "Chunk",
    "Data",
    "Dataset",
    "Images",
    "Normaliser",
    "Part",
    "PixelFormat",
    "Source",
    "Split",
    "batch_count",
    "cut",
    "decode_splits",
    "epoch_draws",
    "fingerprints",
    "image_files",
    "list_images",
    "natural_format",
    "open_source",
    "pixel_chunks",
    "read_ahead",
    "to_pixels",
    "unreadable_error",
    "whole_split",
]
