"""Decoded files, kept on disk between runs.

An entry is a file of pixels and an index with a row for each image. It only ever grows, so other runs
may go on reading it, and any list of files may use it: a row is found by its file's path, size and times.
"""

import errno
import hashlib
import math
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from orthokit._core.progress import progress_bar
from orthokit.data.images._decode import Failure
from orthokit.data.images._format import PixelFormat
from orthokit.data.images._hashes import fingerprints, hashes
from orthokit.data.images._pixels import pixel_chunks

State = tuple[int, int, int, str]

_VERSION = 2  # Raise it when a file would decode to other pixels.
_ROW = np.dtype([(name, "<i8") for name in ("stamp", "fingerprint", "key", "checksum")])
_IDLE_SECONDS = 30 * 24 * 3600
_MOST_GROWTH = 4  # An entry stops growing at this many times the files in use, or deleted ones would pile up.


def cached(
    files: list[Path], states: list[State], form: PixelFormat, progress: bool
) -> tuple[NDArray[np.uint8], NDArray[np.intp], NDArray[Any], list[Failure]]:
    """Decode what the cache lacks. Return its pixels, each file's row or -1, its index, and the failures."""
    stamps = hashes(repr(state).encode() for state in states).numpy()
    entry = _entry_for(states, stamps, form)
    with FileLock(entry.with_suffix(".lock")):
        pixels, index = _read(entry, form)
        if not _usefulness(index, stamps):
            for suffix in (".index", ".pixels"):
                entry.with_suffix(suffix).unlink(missing_ok=True)
            pixels, index = _read(entry, form)
        rows = _newest_rows(index, stamps)
        sound = [row >= 0 and _checksum(index[row], pixels[row]) == index[row]["checksum"] for row in rows]
        missing = np.flatnonzero(np.logical_not(sound))
        rows[missing], count, failures = -1, len(index), []
        with (
            entry.with_suffix(".pixels").open("ab") as pixel_file,
            entry.with_suffix(".index").open("ab") as index_file,
            progress_bar("Decoding", len(missing), show=progress) as advance,
        ):
            del pixels  # Windows will not cut a mapped file, and a kill may have left part of a row.
            pixel_file.truncate(count * math.prod(form.shape))
            index_file.truncate(count * _ROW.itemsize)
            for chunk in pixel_chunks((files[row] for row in missing.tolist()), form):
                new, images = np.zeros(len(chunk.rows), _ROW), chunk.pixels.numpy()
                new["stamp"], new["key"] = stamps[missing[chunk.rows]], chunk.keys
                new["fingerprint"] = fingerprints(chunk.pixels).numpy()
                new["checksum"] = list(map(_checksum, new, images))
                pixel_file.write(images.tobytes())
                index_file.write(new.tobytes())
                rows[missing[chunk.rows]] = count + np.arange(len(new))
                count += len(new)
                failures += chunk.failures
                advance(len(new))
        pixels, index = _read(entry, form)
        entry.with_suffix(".pixels").touch()
    _remove_idle_entries()
    return pixels, rows, index, failures


def _entry_for(states: list[State], stamps: NDArray[np.int64], form: PixelFormat) -> Path:
    """Return the entry that has most of the files, or else one that is named after them."""
    kind = hashlib.sha256(repr((_VERSION, form.shape, form.file_range)).encode()).hexdigest()[:16]
    name = hashlib.sha256(repr(sorted(state[3] for state in states)).encode()).hexdigest()[:16]
    entries = [cache_folder() / f"{kind}-{name}.index", *sorted(cache_folder().glob(f"{kind}-*.index"))]
    return max(entries, key=lambda entry: _usefulness(_read_index(entry), stamps))


def _usefulness(index: NDArray[Any], stamps: NDArray[np.int64]) -> int:
    """Return how many of the files an entry has, or 0 if it should not grow by the others."""
    found = int(np.isin(stamps, index["stamp"]).sum())
    related = 2 * found >= min(len(index), len(stamps))
    # An unreadable file is never found, so a few may be missing from an entry that is complete.
    complete = found >= 0.99 * len(stamps)
    return found if complete or (related and len(index) <= _MOST_GROWTH * found) else 0


def _read_index(entry: Path) -> NDArray[Any]:
    try:
        content = entry.with_suffix(".index").read_bytes()
    except FileNotFoundError:
        content = b""
    return np.frombuffer(content, _ROW, len(content) // _ROW.itemsize)


def _read(entry: Path, form: PixelFormat) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Return the rows that are whole in both files."""
    path = entry.with_suffix(".pixels")
    index = _read_index(entry)[: file_state(path)[0] // math.prod(form.shape)]
    shape = (len(index), *form.shape)
    pixels = np.memmap(path, np.uint8, "r", shape=shape) if len(index) else np.empty(shape, np.uint8)
    return np.asarray(pixels), index


def _newest_rows(index: NDArray[Any], stamps: NDArray[np.int64]) -> NDArray[np.intp]:
    """A damaged image is decoded into a new row, so a file's last row is the one that counts."""
    newest = {stamp: row for row, stamp in enumerate(index["stamp"].tolist())}
    return np.array([newest.get(stamp, -1) for stamp in stamps.tolist()], np.intp)


def _checksum(row: np.void, image: NDArray[np.uint8]) -> int:
    return zlib.crc32(image.data, zlib.crc32(row.tobytes()[:-8]))


def _remove_idle_entries() -> None:
    for path in cache_folder().glob("*.pixels"):
        if time.time() - file_state(path)[1] / 1e9 > _IDLE_SECONDS:
            for suffix in (".index", ".pixels", ".lock"):
                path.with_suffix(suffix).unlink(missing_ok=True)


def file_state(path: Path) -> State:
    """Return what changes when a file does. The change time also moves when a copy keeps the old dates."""
    try:
        found = path.stat()
    except OSError:  # Decoding will name it.
        return 0, 0, 0, str(path)
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, os.path.abspath(path)  # noqa: PTH100


def cache_folder() -> Path:
    """Return the folder of decoded images, which only its owner can read."""
    folder = Path(torch.hub.get_dir()).parent / "orthokit"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def advice_if_unwritable() -> Iterator[None]:
    """Add to a full disk's error how the cache is moved."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            error.add_note(
                "Decoded images are kept in $TORCH_HOME/orthokit. Set TORCH_HOME to a place with room."
            )
        raise
