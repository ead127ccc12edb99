"""Reading labelled images, holding them as tensors, and making batches."""

from orthokit.data._batches import Augmentation, Normaliser, batch_count, epoch_draws, read_ahead
from orthokit.data._decode import unreadable_error
from orthokit.data._folders import image_files
from orthokit.data._open import Data, open_source
from orthokit.data._pixels import Chunk, Images, PixelFormat, natural_format, pixel_chunks, to_pixels
from orthokit.data._source import Part, Source
from orthokit.data._splits import Dataset, Split, cut, decode_splits, whole_split
from orthokit.data._store import fingerprints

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
    "natural_format",
    "open_source",
    "pixel_chunks",
    "read_ahead",
    "to_pixels",
    "unreadable_error",
    "whole_split",
]
