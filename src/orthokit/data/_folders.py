"""Labelled images in class folders, with or without split folders above them."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from orthokit.data._source import Part, Source
from orthokit.errors import InputError

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
    # Pillow cannot read these by itself, and naming them as unreadable beats leaving them out in silence.
    *(".heic", ".heif"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def image_files(folder: Path) -> list[Path]:
    """Return the images at any depth below a folder, in order of name, without hidden files."""
    return [path for path in _files(folder) if path.suffix.lower() in _SUFFIXES]


def _files(folder: Path) -> list[Path]:
    found: list[Path] = []
    visited = set()
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        # A link back to a folder above would be walked without end.
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(filter(_is_content, folders))
        found += [Path(parent, name) for name in sorted(filter(_is_content, files))]
    return found


def read_folder(root: Path) -> Source:
    """List a folder's images by split and class. Classes are matched across splits by name."""
    top = _classes(root)
    named = {name: _SPLITS[name.lower()] for name in top if name.lower() in _SPLITS}
    # A class may be called "train", but then it holds images and no class folders.
    if any(path.parent.parent != root for name in named for path in top[name]):
        if len(set(named.values())) < len(top):
            raise InputError(
                f"{root} mixes split folders with others, or has a split twice: {', '.join(top)}. "
                "Keep one each of train, val and test there, or give the path of the training folder."
            )
        files = {split: _classes(root / name) for name, split in named.items()}
    elif len(named) == len(top) > 1:
        raise InputError(f"The split folders in {root} have no class folders. Put each class in its own.")
    else:
        files = {"train": top}
    classes = sorted({name for by_class in files.values() for name in by_class})
    index = {name: number for number, name in enumerate(classes)}
    parts = {
        split: Part(
            [path for paths in by_class.values() for path in paths],
            np.array([index[name] for name, paths in by_class.items() for _ in paths]),
        )
        for split, by_class in files.items()
    }
    used = {path for paths in files.values() for images in paths.values() for path in images}
    skipped = [path for path in _files(root) if path not in used]
    return Source(root.resolve().name, classes, parts, skipped=skipped)


def _classes(folder: Path) -> dict[str, list[Path]]:
    by_class: dict[str, list[Path]] = {}
    for child in sorted(folder.iterdir()):
        if _is_content(child.name) and child.is_dir() and (files := image_files(child)):
            # macOS writes accents as separate characters, and a class must keep its name across systems.
            by_class.setdefault(unicodedata.normalize("NFC", child.name), []).extend(files)
    if not by_class:
        raise InputError(
            f"{folder} has no class folders with images in them. "
            f"Put each class in its own folder, as in {folder / 'cat' / '1.jpg'}."
        )
    return by_class


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _refuse(error: OSError) -> None:
    raise error
