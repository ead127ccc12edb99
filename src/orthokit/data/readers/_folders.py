"""Labelled images in class folders, with or without split folders above them."""

import os
from collections.abc import Iterator
from pathlib import Path

from orthokit._core.errors import InputError
from orthokit.data.readers._source import SPLITS, Source, source_of_files

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
    # Pillow cannot read these by itself, and naming them as unreadable beats leaving them out in silence.
    *(".heic", ".heif"),
)
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def image_files(folder: Path) -> Iterator[Path]:
    """Yield the images at any depth below a folder, in order of name, without hidden files."""
    return (path for _, path in _files(folder) if is_image_name(path.name))


def is_image_name(name: str) -> bool:
    """Return whether a file's name marks it as an image."""
    return name.lower().endswith(SUFFIXES)


def read_folder(root: Path) -> Source:
    """List a folder's images by split and class. Classes are matched across splits by name."""
    listing = list(_files(root))
    images = [(above, path) for above, path in listing if above and is_image_name(path.name)]
    top = sorted({above[0] for above, _ in images})
    if not top:
        raise InputError(
            f"{root} has no class folders with images in them. Put each class in its own folder, as in "
            f"{root / 'cat' / '1.jpg'}, or give a table of paths and labels."
        )
    named = {name: SPLITS[name.lower()] for name in top if name.lower() in SPLITS}
    files: dict[str, list[tuple[str, Path]]] = {}
    # A class may be called "train", but then it holds images and no class folders.
    if any(len(above) > 1 and above[0] in named for above, _ in images):
        if len(set(named.values())) < len(top):
            raise InputError(
                f"{root} mixes split folders with others, or has a split twice: {', '.join(top)}. "
                "Keep one each of train, val and test there, or give the path of the training folder."
            )
        for name, split in named.items():
            files[split] = [(above[1], path) for above, path in images if above[0] == name and above[1:]]
            if not files[split]:
                raise InputError(
                    f"{root / name} has no class folders. Put each class in its own, or, if these images "
                    "have no labels, give the path of the training folder."
                )
    elif len(named) == len(top) > 1:
        raise InputError(f"The split folders in {root} have no class folders. Put each class in its own.")
    else:
        files["train"] = [(above[0], path) for above, path in images]
    used = {path for pairs in files.values() for _, path in pairs}
    return source_of_files(root, files, [path for _, path in listing if path not in used])


def _files(
    folder: Path, above: tuple[str, ...] = (), ancestors: tuple[Path, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Path]]:
    """Yield each file, after the names of the folders that lead to it."""
    if (real := folder.resolve()) in ancestors:  # A link back to a folder above would be walked without end.
        return
    with os.scandir(folder) as found:
        entries = sorted((entry.is_dir(), entry.name) for entry in found if _is_content(entry.name))
    for is_folder, name in entries:
        if is_folder:
            yield from _files(folder / name, (*above, name), (*ancestors, real))
        else:
            yield above, folder / name


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER
