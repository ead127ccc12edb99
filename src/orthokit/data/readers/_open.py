"""Telling what kind of data an argument names."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from orthokit._core.errors import InputError
from orthokit.data.readers._arrays import read_arrays, read_npz
from orthokit.data.readers._datasets import read_dataset
from orthokit.data.readers._folders import read_folder
from orthokit.data.readers._named import NAMES, read_named
from orthokit.data.readers._source import Source
from orthokit.data.readers._tables import TABLE_SUFFIXES, read_table

Data = str | PathLike[str] | tuple[Any, Any] | Dataset[Any] | Source

_FORMS = "a folder of class folders, a .csv table of paths and labels"


def open_source(
    data: Data,
    *,
    labels: str | None = None,
    images: str | None = None,
    split_column: str | None = None,
    exclude: str | None = None,
) -> Source:
    """Open a named set, class folders, a table, an ``.npz`` file, an ``(x, y)`` pair or a ``Dataset``."""
    if labels or images or split_column or exclude:
        raise InputError("--labels, --images, --split-column and --exclude do not apply to this data.")
    if isinstance(data, Source):
        return data
    if isinstance(data, Dataset):
        return read_dataset(data)
    if isinstance(data, tuple | list) and len(data) == 2:
        return read_arrays({"x_train": data[0], "y_train": data[1]}, "arrays", "the (x, y) pair")
    if not isinstance(data, str | PathLike):
        raise InputError(
            f"Expected a name, a path, an (x, y) pair or a Dataset, not a {type(data).__name__}."
        )
    path = Path(data).expanduser()
    if isinstance(data, str) and data in NAMES:
        if any(child.is_dir() for child in path.glob("*")):
            raise InputError(
                f"{data} is both a built-in data set and a folder here. "
                f"Write ./{data} for the folder, or run from elsewhere for the built-in set."
            )
        return read_named(data)
    if path.is_dir():
        return read_folder(path)
    if not path.exists():
        raise InputError(
            f"{data} does not exist. Give {_FORMS}, an .npz file, or one of: {', '.join(NAMES)}."
        )
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path)
    if path.suffix.lower() != ".npz":
        raise InputError(f"{data} is neither {_FORMS}, nor an .npz file.")
    return read_npz(path)
