"""From a path or an object to a labelled list of images. Nothing here decodes a file."""

from orthokit.data.readers._open import Data, open_source
from orthokit.data.readers._source import Part, Source, cut, in_two_classes
from orthokit.data.readers.files import image_files, list_images
from orthokit.data.readers.tables import is_table

__all__ = [
    "Data",
    "Part",
    "Source",
    "cut",
    "image_files",
    "in_two_classes",
    "is_table",
    "list_images",
    "open_source",
]
