"""From a file or an array to pixels: decoding, the cache and augmentation."""

from orthokit.data.images._batches import Augmentation, Normaliser, batch_count, epoch_draws, read_ahead
from orthokit.data.images._decode import Failure, ImageInput, unreadable_error
from orthokit.data.images._display import as_seen, upright_shape
from orthokit.data.images._exported import described_format, input_description
from orthokit.data.images._format import Images, PixelFormat, channels_last, median_format, natural_format
from orthokit.data.images._hashes import fingerprints, hashes
from orthokit.data.images._photo_augmentation import photo_augmentation
from orthokit.data.images._pixels import Chunk, file_chunks, pixel_chunks, resized, shared_tensor, to_pixels
from orthokit.data.images._store import Stored, gathered, spool, store
