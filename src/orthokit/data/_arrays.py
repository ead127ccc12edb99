"""Labelled images in an ``.npz`` file."""

import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from orthokit.data._pixels import channels_last
from orthokit.data._source import Part, Source
from orthokit.errors import InputError


def read_npz(path: Path) -> Source:
    """Read ``x_train`` and ``y_train``, and if present the same for ``val`` and ``test``, and ``classes``."""
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save arrays of numbers or text with numpy.savez."
        ) from error
    splits = [split for split in ("train", "val", "test") if {f"x_{split}", f"y_{split}"} & arrays.keys()]
    for key in (f"{kind}_{split}" for split in splits or ["train"] for kind in "xy"):
        if key not in arrays:
            raise InputError(f"{path} has no array {key}. It holds: {', '.join(arrays) or 'nothing'}.")
    images = {split: channels_last(arrays[f"x_{split}"], f"x_{split} in {path}") for split in splits}
    labels = {
        split: _labels(arrays[f"y_{split}"], len(images[split]), f"y_{split} in {path}") for split in splits
    }
    values, indices = np.unique(np.concatenate(list(labels.values())), return_inverse=True)
    ends = np.cumsum([len(part) for part in labels.values()])
    parts = {
        split: Part(images[split], part) for split, part in zip(splits, np.split(indices, ends), strict=False)
    }
    return Source(path.stem, _class_names(values, arrays.get("classes"), path), parts)


def _labels(labels: NDArray[Any], count: int, origin: str) -> NDArray[Any]:
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{origin} has shape {labels.shape}, but its images need one label each: ({count},)."
        )
    if labels.dtype.kind in "SU":
        return np.strings.decode(labels.ravel()) if labels.dtype.kind == "S" else labels.ravel()
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels == np.rint(labels))).all():
        raise InputError(f"{origin} must hold whole numbers or text, one class for each image.")
    return labels.ravel().astype(np.int64)


def _class_names(values: NDArray[Any], names: NDArray[Any] | None, path: Path) -> list[str]:
    if names is None or values.dtype.kind == "U":
        return [str(value) for value in values]
    names = _labels(names, names.size, f"classes in {path}")
    if values[0] < 0 or values[-1] >= len(names) or len(set(names)) < len(names):
        raise InputError(
            f"{path} has labels from {values[0]} to {values[-1]} and {len(set(names))} different names in "
            "classes. Give each class its own name, and number the labels from 0."
        )
    return [str(name) for name in names[values]]
