"""Unpacking a zip or tar file once, whatever is in it: only plain files are written, and within limits."""

import bz2
import gzip
import hashlib
import lzma
import os
import re
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

import torch
from filelock import FileLock

from orthokit._core import limits
from orthokit._core.errors import InputError
from orthokit.data.readers.files._listing import Listing, files_of, list_folder

_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
_BLOCK = 4096  # What an empty file or a folder is taken to cost.
_LONGEST_READ = 2**20
_DEEPEST = 64
_IDLE_SECONDS = 30 * 24 * 3600


class _Member(NamedTuple):
    name: str
    size: int
    kind: int
    open: Callable[[], Any]


class _Refused(Exception):
    """Why an archive is not unpacked."""


def is_archive(name: str) -> bool:
    """Return whether a file's name marks it as a zip or tar file."""
    return _SUFFIX.search(name) is not None


def archive_stem(name: str) -> str:
    """Return an archive's name without its suffixes."""
    return _SUFFIX.sub("", name)


def list_download(path: Path) -> Listing:
    """List a folder or an archive. If it has no images, the archives in it count as folders."""
    listing = list_folder(path if path.is_dir() else _unpacked(path, _allowance(path)))
    if not listing.images:
        inner = [file for file in files_of(listing.others) if is_archive(file[1])]
        sizes = [listing.path(file).stat().st_size for file in inner]
        for (key, name), size in zip(inner, sizes, strict=True):
            archive = listing.path((key, name))
            # Archives within one share its allowance, or nesting would multiply it.
            allowed = _allowance(archive) if path.is_dir() else _allowance(path) * size // (sum(sizes) or 1)
            if (folder := (*key, archive_stem(name))) in listing.places:
                folder = (*key, name)
            listing.add(_unpacked(archive, allowed), folder)
            listing.others[key].remove(name)
    return listing


def _allowance(archive: Path) -> int:
    return max(limits.ALWAYS_UNPACKED_BYTES, limits.MOST_UNPACKED_RATIO * archive.stat().st_size)


def _unpacked(archive: Path, allowed: int) -> Path:
    """Return the folder with an archive's files. It gets its name only once they are all there."""
    found = archive.stat()
    if not stat.S_ISREG(found.st_mode):
        raise InputError(f"{archive} is not a regular file.")
    identity = f"{archive.resolve()} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    (cache := Path(torch.hub.get_dir()).parent / "orthokit").mkdir(mode=0o700, parents=True, exist_ok=True)
    (home := cache / "archives").mkdir(exist_ok=True)
    folder, draft = home / hashlib.sha256(os.fsencode(identity)).hexdigest()[:16], home / "partial"
    with FileLock(home / ".lock"):
        shutil.rmtree(draft, ignore_errors=True)  # A killed run left it.
        for old in home.iterdir():
            if old != folder and old.is_dir() and time.time() - old.stat().st_mtime > _IDLE_SECONDS:
                shutil.rmtree(old.rename(draft))
        if not folder.exists():
            try:
                draft.mkdir()
                _unpack(archive, draft, allowed)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        os.utime(folder)
    return folder


def _unpack(archive: Path, folder: Path, allowed: int) -> None:
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK" or archive.suffix.lower() == ".zip"
            file.seek(0)
            _write(_zip_members(file) if is_zip else _tar_members(file), folder, allowed)
    except _Refused as reason:
        raise InputError(
            f"{archive} is not unpacked, as {reason}. If you trust it, unpack it and give the folder."
        ) from None
    except InputError:
        raise
    except (
        *(OSError, EOFError, ValueError, NotImplementedError, RecursionError),
        *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    ) as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault: the decompressors give no number.
            raise InputError(f"Cannot unpack {archive} into {folder.parent}: {error.strerror}.") from error
        raise InputError(f"{archive} is damaged or incomplete ({error}). Download it again.") from error


def _write(members: Iterator[_Member], root: Path, allowed: int) -> None:
    room = shutil.disk_usage(root).free - limits.SPARE_DISK_BYTES
    used, folders = 0, set[tuple[str, ...]]()
    for count, member in enumerate(members, 1):
        parts = _safe_parts(member)
        new = {parts[:end] for end in range(1, len(parts))} - folders
        folders |= new
        used += member.size + _BLOCK * (1 + len(new))
        if count + len(folders) > limits.MOST_ARCHIVE_FILES:
            raise _Refused(f"it has more than the limit of {limits.MOST_ARCHIVE_FILES:,} files")
        if used > allowed:
            raise _Refused(f"it would grow past {allowed / 2**20:,.0f} MiB, the limit for its size")
        if used > room:
            raise InputError(
                f"No room to unpack the archive in {root.parent}. Set TORCH_HOME to a place with room."
            )
        path = root.joinpath(*parts)
        try:
            if new:
                path.parent.mkdir(parents=True, exist_ok=True)
            if member.kind == stat.S_IFREG:
                with member.open() as source, path.open("xb") as target:
                    shutil.copyfileobj(source, target, _LONGEST_READ)
        except (FileExistsError, NotADirectoryError):
            raise _Refused(f"it has two files in the place of {member.name!r}") from None


def _safe_parts(member: _Member) -> tuple[str, ...]:
    path = PureWindowsPath(member.name)  # It knows both kinds of slash, and drives.
    if path.anchor or any(not part.strip(". ") or PureWindowsPath(part).drive for part in path.parts):
        raise _Refused(f"{member.name!r} leads outside its folder")
    if member.kind not in (stat.S_IFREG, stat.S_IFDIR):
        raise _Refused(f"{member.name!r} is a link or a device")
    if len(path.parts) > _DEEPEST:
        raise _Refused(f"its folders are more than {_DEEPEST} deep")
    if member.size < 0:
        raise ValueError("a size is negative")
    return path.parts


def _zip_members(file: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.flag_bits & 1:
                raise _Refused("it needs a password")
            # zipfile holds the output of the other methods in memory, however large it is.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise _Refused("it is compressed by another method than Deflate")
            name = info.filename
            if not info.flag_bits & 0x800:
                with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag for it.
                    name = name.encode("cp437").decode()
            mode = stat.S_IFMT(info.external_attr >> 16) or stat.S_IFREG
            kind = stat.S_IFDIR if name.endswith(("/", "\\")) else mode
            yield _Member(name, info.file_size, kind, partial(archive.open, info))


class _TarStream:
    """Refuses long reads, as tarfile holds a header of any length in memory, and remembers the last."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.seek, self.tell, self.seekable = file, file.seek, file.tell, file.seekable
        self.last = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 2 * _LONGEST_READ:
            raise _Refused("it has a header of over 2 MiB")
        self.last = self.file.read(size)
        return self.last


def _tar_members(file: IO[bytes]) -> Iterator[_Member]:
    decompress = _DECOMPRESSORS.get(file.read(3))
    file.seek(0)
    stream: Any = _TarStream(decompress(file) if decompress else file)
    with tarfile.TarFile(fileobj=stream) as archive:
        for info in archive:
            kind = stat.S_IFDIR if info.isdir() else stat.S_IFREG if info.isreg() else stat.S_IFLNK
            # tarfile keeps every header, so long ones count towards the limit.
            extra = len(info.name) + sum(map(len, (*info.pax_headers, *info.pax_headers.values())))
            yield _Member(info.name, info.size + extra, kind, partial(archive.extractfile, info))
    if stream.last != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut or a bad header for the end.
        raise EOFError("it stops before its end mark")
    stream.read(2 * _LONGEST_READ)  # The checksum is tested at the end of the padding.
