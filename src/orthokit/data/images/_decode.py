"""Opening image files on several threads, and saying why one cannot be read."""

import io
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

from orthokit._core.errors import InputError
from orthokit._core.limits import MOST_PIXELS

ImageInput = Path | bytes | Image.Image
"""A file, the bytes of one, or an image that the caller opened."""
Failure = tuple[Path, str]
"""A file that cannot be read, and the reason. An image with no path is named by its position."""
Reader = Callable[[int, Image.Image, IO[bytes] | None], None]
"""Takes a position, the image and its file. With no file the image is the caller's, and must not change."""

_THREADS = min(16, os.cpu_count() or 1)
_TINY_FILE, _READ_AT_ONCE = 2**12, 2**18
_limit_lock = threading.Lock()


def for_each_image(images: Sequence[ImageInput], read: Reader, start: int = 0) -> dict[int, Failure]:
    """Call ``read`` on several threads, and return the failures. ``start`` images came before these."""
    failures: dict[int, Failure] = {}
    waiting, callers_lock = iter(enumerate(images)), threading.Lock()

    def work(_: int) -> None:
        for index, item in waiting:
            try:
                if isinstance(item, Image.Image):
                    with callers_lock:  # It may be in the list twice, and not yet loaded.
                        read(index, item, None)
                else:
                    with _binary(item) as file, _opened(file) as image:
                        read(index, image, file)
            except MemoryError:
                raise
            except Exception as error:  # Pillow's plug-ins raise all kinds on a damaged file.
                name = item if isinstance(item, Path) else Path(f"image {start + index}")
                failures[index] = name, _reason(error)

    threads = 1 if len(images) < 2 or _is_tiny(images[0]) else _THREADS
    with _our_pixel_limit(), ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    return dict(sorted(failures.items()))


def unreadable_error(failures: Iterable[Failure], *, skippable: bool = True) -> InputError:
    """Return the error that names every unreadable file."""
    lines = [f"\n  {file}: {reason}" for file, reason in failures]
    advice = "Repair or remove them, or pass --skip-unreadable" if skippable else "Repair or remove them"
    return InputError(f"Cannot read {len(lines):,} of the images. {advice}:{''.join(lines)}")


def _is_tiny(item: ImageInput) -> bool:
    """Such a file is decoded in less time than threads take to hand over Python's lock."""
    with suppress(OSError):
        return isinstance(item, Path) and item.stat().st_size < _TINY_FILE
    return False


def _binary(item: Path | bytes) -> IO[bytes]:
    """Given a path instead, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one."""
    if isinstance(item, bytes):
        return io.BytesIO(item)
    found = item.stat()
    if not stat.S_ISREG(found.st_mode):  # Opening a pipe would wait for ever.
        raise ValueError("not a regular file")
    if found.st_size > _READ_AT_ONCE:
        return item.open("rb")
    with item.open("rb", buffering=0) as file:  # Each further call to the system would switch threads.
        return io.BytesIO(file.read())


def _opened(file: IO[bytes]) -> Image.Image:
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        header = file.read(132)
        if header[128:] == b"DICM":
            raise ValueError(
                "DICOM is not read; convert it to a 16-bit PNG or TIFF, with pydicom say"
            ) from None
        if header[4:8] != b"ftyp":
            raise ValueError("not an image in a format that Pillow reads") from None
        from pillow_heif import HeifImageFile  # Not registered, which would change the caller's Pillow.

        file.seek(0)
        image = HeifImageFile(file)
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    return image


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"larger than the limit of {MOST_PIXELS:,} pixels"
    return getattr(error, "strerror", None) or " ".join(str(error).split()) or "damaged"


@contextmanager
def _our_pixel_limit() -> Iterator[None]:
    """Pillow's own limit, which can only be set globally, refuses the photos of some phones."""
    with _limit_lock:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MOST_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = theirs
