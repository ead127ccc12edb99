"""Finding near copies among signatures, in a time that grows as ``n log n``."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray

from orthokit.data._signatures import BITS

Words = NDArray[np.uint64]
Rows = NDArray[np.intp]

# A copy differs in at most this many bits, and the next image in _GAP times as many, and _MARGIN more.
_MOST_BITS, _GAP, _MARGIN = 36, 1.75, 7
_TABLES, _WINDOW = 16, 16
_BLOCK = 512


def most_copies(count: int) -> int:
    """Return how many near copies one picture may have among so many images. More are a kind of picture."""
    return min(max(count // 8, 8), 100)


def distances(some: Words, others: Words) -> NDArray[np.uint16]:
    """Return the bits in which signatures differ."""
    counts = np.bitwise_count(some ^ others)
    return counts[..., 0].astype(np.uint16) + counts[..., 1] + counts[..., 2] + counts[..., 3]


class Index:
    """Upright signatures, sorted in several ways, so that similar ones lie close in at least one."""

    def __init__(self, signatures: Words) -> None:
        self._rows = np.flatnonzero(signatures.any(1))
        self._signatures = signatures[self._rows]
        keys = _keys(self._signatures)
        self._orders = keys.argsort(1, kind="stable")
        self._keys = np.take_along_axis(keys, self._orders, 1)

    def copies(self, queries: Words, *, own: bool = False) -> tuple[Rows, Rows]:
        """Return the rows of queries and of their near copies. ``own`` queries are the index's images.

        Near copies are close, and stand apart: the next image is much farther than any of them. Closeness
        alone would join handwritten ones, of which thousands are more alike than a photo and its JPEG.
        """
        usable = np.flatnonzero(queries[:, 0].any(1) & bool(len(self._rows)))
        blocks = (usable[start : start + _BLOCK] for start in range(0, len(usable), _BLOCK))
        jobs = product(blocks, (queries[:, :-1], queries[:, -1:]))  # A mirror image sorts elsewhere.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            pairs = list(pool.map(lambda job: self._pairs(*job, own=own), jobs))
        found, copies = np.concatenate([np.empty((2, 0), np.intp), *pairs], 1)
        return found, copies

    def _pairs(self, rows: Rows, views: Words, *, own: bool) -> Rows:
        candidates = self._candidates(views[rows, 0])
        apart = self._apart(views[rows], candidates)
        apart[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = BITS
        if own:
            apart[self._rows[candidates] == rows[:, None]] = BITS
        close = apart.min(1) <= _MOST_BITS
        rows, candidates, apart = rows[close], candidates[close], apart[close]
        nearest = np.sort(apart, 1)[:, : most_copies(len(self._rows)) - own + 1]
        gaps = (nearest[:, :-1] <= _MOST_BITS) & (nearest[:, 1:] >= _GAP * nearest[:, :-1] + _MARGIN)
        if len(self._rows) > _WINDOW:  # Running out of candidates is then no sign that none is left.
            gaps &= nearest[:, 1:] < BITS
        reach = np.where(gaps, nearest[:, :-1], np.int32(-1)).max(1)
        query, place = np.nonzero(apart <= reach[:, None])
        return np.stack([rows[query], self._rows[candidates[query, place]]])

    def _candidates(self, queries: Words) -> Rows:
        """Return for each query the sorted places of the signatures beside it in any table."""
        window, tables = np.arange(_WINDOW) - _WINDOW // 2, np.arange(_TABLES)[:, None]
        places = [known.searchsorted(key) for known, key in zip(self._keys, _keys(queries), strict=True)]
        beside = self._orders[tables, (np.stack(places, 1)[..., None] + window) % len(self._rows)]
        return np.sort(beside.reshape(len(queries), -1), 1)

    def _apart(self, queries: Words, candidates: Rows) -> NDArray[np.uint16]:
        words = np.ascontiguousarray(self._signatures.take(candidates, 0).transpose(2, 0, 1))
        counts = np.bitwise_count(words[None] ^ queries.transpose(1, 2, 0)[..., None])
        return counts.sum(1, dtype=np.uint16).min(0)


def _keys(signatures: Words) -> NDArray[np.uint32]:
    """Return ``(tables, images)`` keys: 32 of the bits, starting from another place for each table."""
    halves = np.ascontiguousarray(signatures).view("<u2").T.astype(np.uint32, order="C")
    return halves << np.uint32(16) | np.roll(halves, 5, 0)
