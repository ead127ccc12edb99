"""Reading labelled images, holding them as tensors, and making batches."""

from orthokit.data._dataset import Dataset, Split
from orthokit.data._lasting import dealt_folds, lasting_groups
from orthokit.data._seen import Seen, merge_seen
from orthokit.data._splits import check_not_signals, decode_splits, whole_split
from orthokit.data.images import (
    Augmentation,
    Chunk,
    ImageInput,
    Images,
    Normaliser,
    PixelFormat,
    batch_count,
    described_format,
    epoch_draws,
    fingerprints,
    input_description,
    natural_format,
    photo_augmentation,
    pixel_chunks,
    read_ahead,
    to_pixels,
    unreadable_error,
)
from orthokit.data.readers import (
    Data,
    Part,
    Source,
    cut,
    image_files,
    in_two_classes,
    is_table,
    list_images,
    open_source,
)
