"""Reading labelled images, holding them as tensors, and making batches."""

from orthokit.data._batches import Normaliser, augment, batch_count, shuffled_batches
from orthokit.data._folders import image_files
from orthokit.data._open import open_source
from orthokit.data._pixels import Images, PixelFormat, natural_format, to_pixels
from orthokit.data._source import Part, Source
from orthokit.data._splits import Dataset, Split, decode_splits, fingerprints

__all__ = [
    "Dataset",
    "Images",
    "Normaliser",
    "Part",
    "PixelFormat",
    "Source",
    "Split",
    "augment",
    "batch_count",
    "decode_splits",
    "fingerprints",
    "image_files",
    "natural_format",
    "open_source",
    "shuffled_batches",
    "to_pixels",
]
