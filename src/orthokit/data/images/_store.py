"""Where decoded images are kept: in memory if they are few, and otherwise in a file mapped into it."""

import errno
import hashlib
import math
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from orthokit._core.progress import progress_bar
from orthokit.data.images._decode import Failure
from orthokit.data.images._pixels import Images, PixelFormat, pixel_chunks, shared_tensor

# Below this many bytes, of files and of pixels, decoding again is quick and leaves no copy behind.
_CACHE_FROM = 2**28
_IDLE_SECONDS = 30 * 24 * 3600


class Stored(NamedTuple):
    """Decoded images. The input's image ``read[i]`` is ``pixels[rows[i]]``."""

    pixels: Tensor
    rows: Tensor
    read: list[int]
    fingerprints: Tensor
    failures: list[Failure]


def fingerprints(pixels: Tensor) -> Tensor:
    """Return a 64-bit hash of each image."""
    return _hashes(image.data for image in pixels.contiguous().numpy())


def store(images: Images, form: PixelFormat, identity: str, *, progress: bool) -> Stored:
    """Decode the images. Many files go to a cache, where ``identity`` finds them again."""
    if isinstance(images, list):
        states = [_state(path) for path in images]
        if max(len(images) * math.prod(form.shape), sum(state[0] for state in states)) >= _CACHE_FROM:
            stamps = _hashes(repr(state).encode() for state in states)
            with _advice_if_unwritable():
                return _cached(images, stamps, form, identity, progress)
    elif (
        form.white
        and images.dtype == np.uint8
        and images.shape[1:] == form.shape
        and images.flags.c_contiguous
    ):
        pixels, rows = shared_tensor(images), torch.arange(len(images))
        return Stored(pixels, rows, rows.tolist(), fingerprints(pixels), [])
    read: list[int] = []
    failures: list[Failure] = []

    def blocks() -> Iterable[NDArray[Any]]:
        for chunk in pixel_chunks(images, form):
            read.extend(chunk.rows)
            failures.extend(chunk.failures)
            yield chunk.pixels.numpy()

    pixels = shared_tensor(spool(blocks()))
    return Stored(pixels, torch.arange(len(read)), read, fingerprints(pixels), failures)


def spool(blocks: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Join arrays of one type, in a nameless file if they are large."""
    held: list[NDArray[Any]] = []
    blocks, size = iter(blocks), 0
    for block in blocks:
        held.append(block)
        if (size := size + block.nbytes) >= _CACHE_FROM:
            break
    else:
        return np.concatenate(held)
    with _advice_if_unwritable(), tempfile.TemporaryFile(dir=_cache_folder()) as file:
        for part in (held, blocks):
            file.writelines(np.ascontiguousarray(block).data for block in part)
        file.flush()
        return np.memmap(file, block.dtype, "r").reshape(-1, *block.shape[1:])


def _cached(files: list[Path], stamps: Tensor, form: PixelFormat, identity: str, progress: bool) -> Stored:
    """Append the files that the cache lacks. It only ever grows, so other runs may go on reading it.

    Beside the pixels, an index has each row's stamp (of its file's path, size and times) and fingerprint.
    """
    name = hashlib.sha256(os.fsencode(f"{identity} {form.shape}")).hexdigest()[:32]
    pixel_path, index_path, lock = (
        _cache_folder() / f"{name}.{kind}" for kind in ("pixels", "index", "lock")
    )
    row_bytes, failures = math.prod(form.shape), []
    with FileLock(lock):
        index = _read_index(index_path, pixel_path, row_bytes)
        if 2 * torch.isin(index[:, 0], stamps).sum() < len(index):  # Mostly files that have since changed.
            index = index[:0]
            index_path.unlink()
            pixel_path.unlink()
        missing = (~torch.isin(stamps, index[:, 0])).nonzero()[:, 0]
        with (
            pixel_path.open("ab") as pixel_file,
            index_path.open("ab") as index_file,
            progress_bar("Decoding", len(missing), show=progress) as advance,
        ):
            # A kill may have left part of a row.
            pixel_file.truncate(len(index) * row_bytes)
            index_file.truncate(len(index) * 16)
            for chunk in pixel_chunks((files[row] for row in missing.tolist()), form):
                pixel_file.write(chunk.pixels.numpy().tobytes())
                pixel_file.flush()
                os.fsync(pixel_file.fileno())
                entries = torch.stack([stamps[missing[chunk.rows]], fingerprints(chunk.pixels)], 1)
                index_file.write(entries.numpy().tobytes())
                failures += chunk.failures
                advance(len(chunk.rows))
        index = _read_index(index_path, pixel_path, row_bytes)
        pixel_path.touch()
        shape = (len(index), *form.shape)
        pixels = (
            np.memmap(pixel_path, np.uint8, "r", shape=shape) if len(index) else np.empty(shape, np.uint8)
        )
    _remove_idle_entries()
    known, order = index[:, 0].sort()
    read = torch.isin(stamps, known).nonzero()[:, 0]
    rows = order[torch.searchsorted(known, stamps[read])]
    return Stored(shared_tensor(pixels), rows, read.tolist(), index[rows, 1], failures)


def _read_index(index_path: Path, pixel_path: Path, row_bytes: int) -> Tensor:
    if not (index_path.exists() and pixel_path.exists()):
        return torch.empty(0, 2, dtype=torch.long)
    count = min(index_path.stat().st_size // 16, pixel_path.stat().st_size // row_bytes)
    return torch.from_numpy(np.fromfile(index_path, "<i8", 2 * count)).view(count, 2)


def _remove_idle_entries() -> None:
    for path in _cache_folder().glob("*.pixels"):
        if time.time() - _state(path)[1] / 1e9 > _IDLE_SECONDS:
            for suffix in (".index", ".pixels", ".lock"):
                path.with_suffix(suffix).unlink(missing_ok=True)


def _state(path: Path) -> tuple[int, int, int, str]:
    """Return what changes when a file does. The change time also moves when a copy keeps the old dates."""
    try:
        found = path.stat()
    except OSError:  # Decoding will name it.
        return 0, 0, 0, str(path)
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, os.path.abspath(path)  # noqa: PTH100


def _cache_folder() -> Path:
    folder = Path(torch.hub.get_dir()).parent / "orthokit"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds copies of the user's images.
    return folder


@contextmanager
def _advice_if_unwritable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            error.add_note(
                "Decoded images are kept in $TORCH_HOME/orthokit. Set TORCH_HOME to a place with room."
            )
        raise


def _hashes(contents: Iterable[Any]) -> Tensor:
    digests = b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return torch.from_numpy(np.frombuffer(digests, "<i8").copy())
