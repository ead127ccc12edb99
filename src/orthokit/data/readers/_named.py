"""The data sets that can be asked for by name."""

import dataclasses
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orthokit._core.errors import InputError
from orthokit.data.readers._source import Part, Source, cut, source_of_files

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}
NAMES = ("digits", *_TORCHVISION, "omniglot")
_DIGITS = [str(digit) for digit in range(10)]


def read_named(name: str) -> Source:
    """Return a named set. All but ``digits`` are downloaded once, to ``$TORCH_HOME/datasets``."""
    if name == "digits":
        return _digits()
    if name == "omniglot":
        return _omniglot()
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
    from torchvision import datasets

    root = Path(torch.hub.get_dir()).parent / "datasets"
    try:
        with redirect_stdout(sys.stderr):
            return getattr(datasets, kind)(root, download=True, **which)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download {name} to {root}. Check the connection, or use digits, which needs none."
        ) from error


def _omniglot() -> Source:
    """Every character is a class. The drawings of the last five of its twenty writers are the test split."""
    files: dict[str, list[tuple[str, Path]]] = {"train": [], "test": []}
    for background in (True, False):
        folder = Path(_download("omniglot", "Omniglot", background=background).target_folder)
        for file in folder.glob("*/*/*_[0-9][0-9].png"):
            files["test" if int(file.stem[-2:]) > 15 else "train"].append(("/".join(file.parts[-3:-1]), file))
    return dataclasses.replace(source_of_files(folder.parent, files), name="omniglot")


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    rows = zip(("train", "test"), cut(digits.target, 0.2), strict=True)
    parts = {name: Part(digits.images[part], digits.target[part]) for name, part in rows}
    return Source("digits", _DIGITS, parts, white=16.0)
