"""What lies in a folder or an archive, and what its names say about classes and splits."""

from orthokit.data.readers.files._archives import archive_stem, is_archive, list_download
from orthokit.data.readers.files._folders import splits_on_paths
from orthokit.data.readers.files._layout import Layout, read_layout
from orthokit.data.readers.files._listing import (
    Listing,
    files_of,
    image_files,
    list_folder,
    list_images,
)
from orthokit.data.readers.files._names import (
    class_in_name,
    doubtful_classes,
    is_image_name,
    is_missing,
    other_words,
    plain_label,
    plain_split,
    split_in,
    stem,
    words,
)
from orthokit.data.readers.files._request import Doubt, File, Key, Request, relative

__all__ = [
    "Doubt",
    "File",
    "Key",
    "Layout",
    "Listing",
    "Request",
    "archive_stem",
    "class_in_name",
    "doubtful_classes",
    "files_of",
    "image_files",
    "is_archive",
    "is_image_name",
    "is_missing",
    "list_download",
    "list_folder",
    "list_images",
    "other_words",
    "plain_label",
    "plain_split",
    "read_layout",
    "relative",
    "split_in",
    "splits_on_paths",
    "stem",
    "words",
]
