"""Telling what kind of data an argument names."""

from pathlib import Path

from orthokit.data._arrays import read_npz
from orthokit.data._folders import read_folder
from orthokit.data._named import NAMES, read_named
from orthokit.data._source import Source
from orthokit.errors import InputError


def open_source(data: str | Path) -> Source:
    """Open a named set, a folder of class folders or an ``.npz`` file."""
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
            f"{data} does not exist. Give a folder of class folders, an .npz file, "
            f"or one of: {', '.join(NAMES)}."
        )
    if path.suffix.lower() != ".npz":
        raise InputError(f"{data} is neither a folder of class folders nor an .npz file.")
    return read_npz(path)
