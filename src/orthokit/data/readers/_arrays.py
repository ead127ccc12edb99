"""Labelled images in arrays: an ``.npz`` file, or an ``(x, y)`` pair."""

import dataclasses
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray

from orthokit._core.errors import InputError, some
from orthokit._core.limits import MOST_ARCHIVE_BYTES
from orthokit.data.images import channels_last
from orthokit.data.readers._source import Part, Source
from orthokit.data.readers.files import doubtful_classes, plain_split, words

_SPLITS = ("train", "val", "test")
_KINDS = {
    **dict.fromkeys(("x", "image", "images", "imgs", "data"), "x"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "y"),
}


def read_npz(path: Path) -> Source:
    """Read ``x_train`` and ``y_train``, and if present the same for ``val`` and ``test``, and ``classes``."""
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
            assert archive.zip is not None
            size = sum(member.file_size for member in archive.zip.infolist())
            arrays = dict(archive) if size <= MOST_ARCHIVE_BYTES else None
    except (ValueError, EOFError, BadZipFile, zlib.error, MemoryError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save arrays of numbers or text with numpy.savez."
        ) from error
    if arrays is None:
        raise InputError(
            f"{path} unpacks to {size / 2**30:,.0f} GiB, and the limit is {MOST_ARCHIVE_BYTES >> 30}. "
            "Save the images as files, or pass memory-mapped arrays to orthokit.train: those are streamed."
        )
    names = _usual_names(list(arrays), path)
    usual = {new: arrays[old] for new, old in names.items()}
    source = read_arrays((usual or arrays) | {"classes": arrays.get("classes")}, path.stem, str(path))
    notes = [f"the arrays {', '.join(names.values())}", *doubtful_classes(source.classes)]
    if unused := [name for name in arrays if name not in (*names.values(), "classes")]:
        notes.append(f"not used: {some(unused)}")
    return dataclasses.replace(source, reading="; ".join(notes))


def _usual_names(names: list[str], path: Path) -> dict[str, str]:
    """Return which array stands for ``x_train`` and so on. Others write ``X_test`` or ``val_labels``."""
    found: dict[str, list[str]] = {}
    for name in names:
        kinds = {_KINDS[word] for word in words(name) if word in _KINDS}
        rest = " ".join(word for word in words(name) if word not in _KINDS)
        if kinds and (split := plain_split(rest) if rest else "all") in (*_SPLITS, "all"):
            found.setdefault(f"{max(kinds)}_{split}", []).append(name)
    whole = {kind: found.pop(f"{kind}_all", []) for kind in "xy"}
    if all(whole.values()) and not {"x_train", "y_train"} & found.keys():
        found |= {f"{kind}_train": given for kind, given in whole.items()}
    for usual, given in found.items():
        if len(given) > 1 and usual not in given:
            raise InputError(f"{path} has the arrays {' and '.join(given)}. Name just one of them {usual}.")
    if "y_test" not in found and "x_test" not in names:  # A competition's test images have no labels.
        found.pop("x_test", None)
    return {usual: usual if usual in given else given[0] for usual, given in found.items()}


def read_arrays(arrays: dict[str, Any], name: str, origin: str) -> Source:
    """Read arrays, tensors or lists, which are named as in an ``.npz`` file."""
    splits = [split for split in _SPLITS if {f"x_{split}", f"y_{split}"} & arrays.keys()]
    for key in (f"{kind}_{split}" for split in splits or ["train"] for kind in "xy"):
        if key not in arrays:
            held = ", ".join(name for name, array in arrays.items() if array is not None)
            raise InputError(f"{origin} has no array {key}. It holds: {held or 'nothing'}.")
    images, labels = {}, {}
    for split in splits:
        x, y = f"x_{split} in {origin}", f"y_{split} in {origin}"
        images[split] = channels_last(as_array(arrays[f"x_{split}"], x), x)
        labels[split] = _labels(as_array(arrays[f"y_{split}"], y), len(images[split]), y)
    values, indices = np.unique(np.concatenate(list(labels.values())), return_inverse=True)
    ends = np.cumsum([len(part) for part in labels.values()])
    parts = {
        split: Part(images[split], part) for split, part in zip(splits, np.split(indices, ends), strict=False)
    }
    classes = _class_names(values, arrays.get("classes"), origin)
    return Source(name, classes, parts, reading="; ".join([origin, *doubtful_classes(classes)]))


def as_array(values: Any, origin: str) -> NDArray[Any]:
    """Return a tensor, a list or a column of a data frame as an array."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{origin} holds items of different shapes. Pass them as a Dataset.") from error
    return (
        array.astype(str) if array.dtype == object and all(isinstance(v, str) for v in array.flat) else array
    )


def _labels(labels: NDArray[Any], count: int, origin: str) -> NDArray[Any]:
    table = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"
    if table and ((labels == 1).sum(1) == 1).all() and np.count_nonzero(labels) == len(labels):  # One-hot.
        labels = labels.argmax(1)
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{origin} has shape {labels.shape}, but its images need one label each: ({count},)."
        )
    if labels.dtype.kind in "SU":
        return np.strings.decode(labels.ravel()) if labels.dtype.kind == "S" else labels.ravel()
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels == np.rint(labels))).all():
        raise InputError(f"{origin} must hold whole numbers or text, one class for each image.")
    return labels.ravel().astype(np.int64)


def _class_names(values: NDArray[Any], names: Any, origin: str) -> list[str]:
    if names is None or values.dtype.kind == "U":
        return [str(value) for value in values]
    names = _labels(np.asarray(names), np.size(names), f"classes in {origin}")
    if values[0] < 0 or values[-1] >= len(names) or len(set(names)) < len(names):
        raise InputError(
            f"{origin} has labels from {values[0]} to {values[-1]} and {len(set(names))} different names in "
            "classes. Give each class its own name, and number the labels from 0."
        )
    return [str(name) for name in names[values]]
