"""The data sets that can be asked for by name."""

import dataclasses
import os
import sys
import zipfile
from contextlib import nullcontext, redirect_stdout
from http.client import HTTPException
from pathlib import Path
from ssl import SSLError
from typing import Any
from urllib.error import URLError

import numpy as np
import torch
from filelock import FileLock

from orthokit._core.errors import InputError
from orthokit.data.readers._source import Filed, Part, Source, cut, source_of_files

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}
NAMES = ("digits", *_TORCHVISION, "omniglot")
# How torchvision's messages begin.
_FAILED_DOWNLOAD = ("Error downloading", "File not found or corrupted", "Dataset not found")
_DIGITS = [str(digit) for digit in range(10)]


def read_named(name: str) -> Source:
    """Return a named set. All but ``digits`` are downloaded once, to ``$TORCH_HOME/datasets``."""
    source = _digits() if name == "digits" else _omniglot() if name == "omniglot" else _torchvision(name)
    return dataclasses.replace(source, reading=f"the built-in set {name}")


def _torchvision(name: str) -> Source:
    parts = {}
    for split in ("train", "test"):
        which = {"split": split} if name == "svhn" else {"train": split == "train"}
        found = _download(name, _TORCHVISION[name], **which)
        parts[split] = Part(
            np.asarray(found.data), np.asarray(found.labels if name == "svhn" else found.targets)
        )
    numerals = name in ("mnist", "svhn")
    return Source(name, _DIGITS if numerals else list(found.classes), parts, mirrors=not numerals)


def _download(name: str, kind: str, **which: Any) -> Any:
    """Return torchvision's reader of a set. Of several processes, one downloads and the others wait."""
    from torchvision import datasets

    (root := Path(torch.hub.get_dir()).parent / "datasets").mkdir(parents=True, exist_ok=True)
    # Nobody downloads into a shared copy that is read-only.
    with FileLock(root / f".{name}.lock") if os.access(root, os.W_OK) else nullcontext():
        _finish_unpacking(root, kind)
        try:
            with redirect_stdout(sys.stderr):
                return getattr(datasets, kind)(root, download=True, **which)
        except (URLError, HTTPException, ConnectionError, TimeoutError, SSLError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not str(error).startswith(_FAILED_DOWNLOAD):
                raise
            raise InputError(
                f"Could not download {name} to {root}. Check the connection, or use digits, which needs "
                f"none. The cause: {' '.join(str(error).split())}"
            ) from error


def _finish_unpacking(root: Path, kind: str) -> None:
    """torchvision checks these sets' archives, but trusts what a killed run unpacked from them."""
    for packed in (root / kind / "raw").glob("*-ubyte.gz"):
        unpacked = packed.with_suffix("")
        # A gzip file ends with the size of its contents.
        size = int.from_bytes(packed.read_bytes()[-4:], "little")
        if unpacked.exists() and unpacked.stat().st_size != size:
            unpacked.unlink()
    archives = root.glob("omniglot-py/images_*.zip") if kind == "Omniglot" else ()
    for packed in filter(zipfile.is_zipfile, archives):
        with zipfile.ZipFile(packed) as archive:
            for member in archive.infolist():
                file = packed.parent / member.filename
                if not (member.is_dir() or (file.exists() and file.stat().st_size == member.file_size)):
                    archive.extract(member, packed.parent)


def _omniglot() -> Source:
    """Every character is a class. The drawings of the last five of its twenty writers are the test split."""
    files: dict[str, Filed] = {"train": {}, "test": {}}
    for background in (True, False):
        folder = Path(_download("omniglot", "Omniglot", background=background).target_folder)
        for file in folder.glob("*/*/*_[0-9][0-9].png"):
            filed = files["test" if int(file.stem[-2:]) > 15 else "train"]
            filed.setdefault(("/".join(file.parts[-3:-1]), file.parent), []).append(file.name)
    return dataclasses.replace(source_of_files(folder.parent, files), name="omniglot")


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    rows = zip(("train", "test"), cut(digits.target, 0.2), strict=True)
    parts = {name: Part(digits.images[part], digits.target[part]) for name, part in rows}
    return Source("digits", _DIGITS, parts, white=16.0)
