"""Writing files so that a kill or a full disk leaves the old ones whole."""

import os
from collections.abc import Mapping
from pathlib import Path

from orthokit._core.errors import InputError


def replace_files(contents: Mapping[Path, bytes | memoryview]) -> None:
    """Write every file in full, and only then put them in place, in order."""
    drafts = {path: path.with_name(f".{path.name}.partial") for path in contents}
    try:
        for path, draft in drafts.items():
            try:
                with draft.open("wb") as file:
                    file.write(contents[path])
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from error
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def new_file(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Return a path that may be written to, with its folder made."""
    path = Path(path).expanduser()
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} already exists. Choose another name, or pass --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
