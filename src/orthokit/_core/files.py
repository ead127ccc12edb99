"""Writing files so that a kill or a full disk leaves the old ones whole."""

import os
import shutil
import sys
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
                    if path.exists():  # A private file stays private.
                        shutil.copymode(path, draft)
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


def spreadsheet_text(cell: str) -> str:
    """Return a CSV cell that a spreadsheet will not run as a formula."""
    plain_number = cell[1:].isdigit() and cell[0] in "+-"
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) and not plain_number else cell


def log(*lines: str) -> None:
    """Print lines on standard error. A job goes on when no one reads them."""
    try:
        for line in lines:
            print(line, file=sys.stderr, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
