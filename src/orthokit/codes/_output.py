"""A codebook as text or as a file."""

from pathlib import Path

import numpy as np
from torch import Tensor

from orthokit._core.errors import InputError


def preview(codes: Tensor) -> str:
    """Return the start of a codebook, one code a line.

    >>> from orthokit.codes import kasami
    >>> print(preview(kasami(4)[:2]))
    ++++-+-++--+---
    --+-+++-++++++-
    """
    binary = bool((codes[:32].abs() == 1).all())
    shown = codes[:32, : 72 if binary else 10]
    lines = [
        "".join("-+"[chip > 0] if binary else f"{chip:+7.3f}" for chip in row)
        + (" ..." if len(row) < codes.shape[1] else "")
        for row in shown.tolist()
    ]
    return "\n".join([*lines, "..."] if len(shown) < len(codes) else lines)


def save(codes: Tensor, path: str | Path) -> None:
    """Write a codebook to a new ``.npy`` or ``.csv`` file, one code a row."""
    path = Path(path)
    if path.suffix not in (".npy", ".csv"):
        raise InputError(f"Cannot tell how to write {path}. End its name with .npy or .csv.")
    if path.exists():
        raise InputError(f"{path} already exists. Choose another name, or remove it.")
    if path.suffix == ".npy":
        np.save(path, codes.numpy(force=True))
    else:
        np.savetxt(path, codes.numpy(force=True), "%.9g", ",")
