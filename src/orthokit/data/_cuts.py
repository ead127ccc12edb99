"""Stratified cuts that keep families of images whole, and take them in the order of their numbers."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray


def held_out(families: NDArray[Any], labels: NDArray[Any], fraction: float) -> NDArray[np.bool_]:
    """Mark that fraction of each class, as nearly as whole families allow, and never all of a class."""
    counts = np.bincount(labels)
    left, wanted = counts.tolist(), np.minimum(np.floor(counts * fraction + 0.5), counts - 1).tolist()
    held = np.zeros(families.max() + 1, bool)
    for least_gain in (1, 0):  # A pair fills a place for one only if no single image is left.
        for family, members in _members(families, labels) if max(wanted) > 0 else ():
            gain = sum(abs(wanted[label]) - abs(wanted[label] - count) for label, count in members)
            if gain >= least_gain and not held[family] and all(left[label] > n for label, n in members):
                held[family] = True
                for label, count in members:
                    wanted[label] -= count
                    left[label] -= count
    return held[families]


def fold_numbers(families: NDArray[Any], labels: NDArray[Any], k: int) -> NDArray[np.intp]:
    """Give each family to the fold that has least of its classes, and among those to the smallest."""
    filled, sizes = np.zeros((labels.max() + 1, k), np.int64), np.zeros(k, np.int64)
    folds = np.zeros(families.max() + 1, np.intp)
    # The largest go first, so that the small can even out what they leave.
    for family, members in sorted(_members(families, labels), key=lambda f: -sum(n for _, n in f[1])):
        classes, counts = np.array(members).T
        folds[family] = fold = np.lexsort((sizes, counts @ filled[classes]))[0]
        filled[classes, fold] += counts
        sizes[fold] += counts.sum()
    return folds[families]


def _members(families: NDArray[Any], labels: NDArray[Any]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Yield each family, with each of its classes and how many images of it."""
    classes = labels.max() + 1
    pairs, counts = np.unique(families * classes + labels, return_counts=True)
    rows = zip((pairs // classes).tolist(), (pairs % classes).tolist(), counts.tolist(), strict=True)
    for family, own in groupby(rows, lambda row: row[0]):
        yield family, [row[1:] for row in own]
