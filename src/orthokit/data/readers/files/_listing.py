"""One walk of a folder: its images, its other files, and the images that are set aside."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from orthokit._core.errors import InputError
from orthokit.data.readers.files._names import is_container, is_image_name, stem, words
from orthokit.data.readers.files._request import File, Key, Request

Tree = dict[Key, list[str]]

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP|.{4}ftyp(avi[fs]|hei[cx]|mif1)",
    re.DOTALL,
)
_SUFFIX = re.compile(r"\.(?!\d+$)\w{1,11}$")  # The end of scan.0012 is a number, and no suffix.
_MASK = "masks?|seg|segmentations?|gt|ground[ _-]?truth|trimaps?"
_MASK_FILE = re.compile(rf"(.+?)[ ._-](?:{_MASK})(?:[ ._-]?\d+)?|(?:{_MASK})[ ._-](.+)", re.IGNORECASE)
_MASK_WORD = re.compile(rf"(?<![a-z])(?:{_MASK}|annotations?|labels)(?![a-z])", re.IGNORECASE)


@dataclass
class Listing:
    """The files below a root, by folder and in order of name."""

    root: Path
    images: Tree = field(default_factory=dict)
    others: Tree = field(default_factory=dict)
    places: dict[Key, Path] = field(default_factory=dict)
    """Where each folder is. That of an unpacked archive is not below the root."""

    def path(self, file: File) -> Path:
        """Return a file's place on disk."""
        return self.folder(file[0]) / file[1]

    def folder(self, key: Key) -> Path:
        """Return a folder's place on disk."""
        if key not in self.places:
            self.places[key] = self.root.joinpath(*key)
        return self.places[key]

    def add(self, folder: Path, key: Key = (), ancestors: tuple[Path, ...] = ()) -> None:
        """Walk a folder, without hidden files and litter."""
        if (real := folder.resolve()) in ancestors:  # A link back to a folder above would never end.
            return
        folders, images, others = [], [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif is_image_name(entry.name) or _IMAGE_START.match(_start_if_no_suffix(entry)):
                    images.append(entry.name)
                else:
                    others.append(entry.name)
        self.places[key] = folder
        for tree, names in ((self.images, images), (self.others, others)):
            if names:
                tree[key] = sorted(names)
        for name in sorted(folders):
            self.add(folder / name, (*key, name), (*ancestors, real))

    def folder_named(self, name: str | None) -> Key | None:
        """Return the folder that an option names, from the root or from the working directory."""
        if not name:
            return None
        ways = [Path(name).parts]
        if (place := Path(name).expanduser().resolve()).is_relative_to(root := self.root.resolve()):
            ways.append(place.relative_to(root).parts)
        return next((key for key in ways if key in self.places), None)

    def excluded(self, request: Request) -> set[File]:
        """Return the images that ``exclude`` matches, or that lie outside the folder ``images``."""
        only = self.folder_named(request.images) or ()
        if not (only or request.exclude):
            return set()
        if request.exclude and not any(
            map(request.excludes, chain(*map(files_of, (self.images, self.others))))
        ):
            raise InputError(f"--exclude {request.exclude} matches nothing in {request.data}.")
        return {
            file for file in files_of(self.images) if file[0][: len(only)] != only or request.excludes(file)
        }

    def masks(self) -> set[File]:
        """Return the images that are named as the mask of another: x_mask.png, or masks/x.png."""
        found: set[File] = set()
        twins: dict[tuple[Key, ...], list[Key]] = {}
        for key in self.images:
            if not any(map(_MASK_WORD.search, key)):
                twins.setdefault(_subject(key), []).append(key)
        for key, names in self.images.items():
            if _MASK_WORD.search("\n".join(names)):
                stems = set(map(stem, names))
                found.update((key, name) for name in names if _masked(name) in stems)
            if any(map(_MASK_WORD.search, key)) and (subjects := twins.get(_subject(key))):
                stems = {stem(name) for twin in subjects for name in self.images[twin]}
                if 2 * sum(stem(name) in stems or _masked(name) in stems for name in names) > len(names):
                    found.update((key, name) for name in names)
        return found

    def check_formats(self) -> None:
        """Name the cause if the pictures are in a form that is not read."""
        others = list(files_of(self.others))
        for file in others[:: len(others) // 50 + 1]:
            path = self.path(file)
            if path.suffix.lower() in (".dcm", ".dicom") or _start_if_no_suffix(path)[128:] == b"DICM":
                raise InputError(
                    f"{self.root} holds DICOM files, such as {path.name}, which are not read. Convert them "
                    "to PNG with the window that suits them, for instance with pydicom or dcmj2pnm."
                )
            if path.suffix.lower() in (".parquet", ".arrow", ".tfrec", ".tfrecord") and not self.images:
                raise InputError(
                    f"{self.root} holds no image files, and {path.suffix} files are not read. Save their "
                    "images in class folders, or pass them to orthokit.train as a Dataset."
                )


def list_folder(root: Path) -> Listing:
    """List a folder at any depth."""
    listing = Listing(root)
    listing.add(root)
    return listing


def list_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the images at any depth below a folder, and its other files, without hidden files."""
    listing = list_folder(folder)
    if not listing.images:
        listing.check_formats()
    images, others = (list(map(listing.path, files_of(tree))) for tree in (listing.images, listing.others))
    return images, others


def image_files(folder: Path) -> Iterator[Path]:
    """Yield the images at any depth below a folder, in order of name, without hidden files."""
    return iter(list_images(folder)[0])


def files_of(tree: Tree) -> Iterator[File]:
    """Yield each file of a tree."""
    return ((key, name) for key, names in tree.items() for name in names)


def _start_if_no_suffix(file: os.DirEntry[str] | Path) -> bytes:
    # Opening a pipe would wait for ever.
    if _SUFFIX.search(file.name) or not file.is_file() or not os.access(file, os.R_OK):
        return b""
    with Path(file).open("rb") as opened:
        return opened.read(132)


def _masked(name: str) -> str | None:
    found = _MASK_FILE.fullmatch(stem(name))
    return (found[1] or found[2]) if found else None


def _subject(key: Key) -> tuple[Key, ...]:
    """Return what is left of a path without words such as images and masks. Twin folders share it."""
    parts = (_MASK_WORD.sub("", part) for part in key)
    return tuple(
        (*(word for word in words(part) if not is_container(word)), *re.findall(r"\d+", part))
        for part in parts
        if re.search(r"[^\W_]", part) and not is_container(part)
    )
