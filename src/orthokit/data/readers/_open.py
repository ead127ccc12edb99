"""Telling what kind of data an argument names."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from orthokit._core.errors import InputError
from orthokit.data.readers._arrays import read_arrays, read_npz
from orthokit.data.readers._datasets import read_dataset
from orthokit.data.readers._labelled import read_download, read_listed
from orthokit.data.readers._named import NAMES, read_named
from orthokit.data.readers._source import Source
from orthokit.data.readers.files import Request, is_archive
from orthokit.data.readers.tables import is_table, is_workbook

Data = str | PathLike[str] | tuple[Any, Any] | Dataset[Any] | Source

_FORMS = "a folder of class folders, a .zip or .tar of one, a .csv table of paths and labels"


def open_source(
    data: Data,
    *,
    labels: str | None = None,
    images: str | None = None,
    split_column: str | None = None,
    exclude: str | None = None,
    group: str | None = None,
) -> Source:
    """Open a named set, a folder, an archive, a table, an ``.npz`` file, an ``(x, y)`` pair or a ``Dataset``.

    The options settle how a folder, an archive or a table is read, where that is in doubt. ``labels`` is
    ``folders``, ``subfolders``, ``filenames`` or a column. ``images`` is a folder or a column.
    ``split_column`` and ``group`` are a column or ``none``. ``exclude`` is patterns with commas between them.
    """
    if isinstance(data, str | PathLike) and not (isinstance(data, str) and data in NAMES):
        path = Path(data).expanduser()
        request = Request(fspath(data), labels, images, split_column, exclude, group)
        if not path.exists():
            raise InputError(
                f"{data} does not exist. Give {_FORMS}, an .npz file, or one of: {', '.join(NAMES)}."
            )
        if path.is_dir() or is_archive(path.name):
            return read_download(path, request)
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise InputError(f"{data} is not a regular file.")
        if is_table(path.name):
            return read_listed(path, request)
        if is_workbook(path.name):
            raise InputError(f'{data} is a workbook, which is not read. Save it as "CSV UTF-8".')
        if path.suffix.lower() != ".npz":
            raise InputError(f"{data} is neither {_FORMS}, nor an .npz file.")
    if labels or images or split_column or exclude or group:
        raise InputError(
            "--labels, --images, --split-column, --exclude and --group apply only to a folder, an archive "
            "or a table."
        )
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
    if not (isinstance(data, str) and data in NAMES):
        return read_npz(Path(data).expanduser())
    if any(child.is_dir() for child in Path(data).glob("*")):
        raise InputError(
            f"{data} is both a built-in data set and a folder here. "
            f"Write ./{data} for the folder, or run from elsewhere for the built-in set."
        )
    return read_named(data)
