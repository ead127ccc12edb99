"""A record of the images that a run learnt from, by which their copies are known in other data."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orthokit.data._identities import Hashes, Identities, name_hashes
from orthokit.data._legacy import legacy_matches
from orthokit.data._neighbours import Index, Words, distances, most_copies
from orthokit.data._signatures import BITS, signatures
from orthokit.data.images import Chunk, PixelFormat, fingerprints

# Files of one Roboflow name need only resemble each other. That is needed, as many are called "image_jpg".
_MOST_BITS_IF_NAMED = 78
_NO_HASHES = torch.empty(0, dtype=torch.long)
_EMPTY = {
    "exact": _NO_HASHES,
    "names": _NO_HASHES,
    "signatures": torch.empty(0, BITS // 64, dtype=torch.long),
    "test_copies": _NO_HASHES,
    "test_unseen": _NO_HASHES,
    "fingerprints": _NO_HASHES,  # All that 0.2.0 recorded.
}


def record(*learnt: Identities) -> dict[str, Tensor]:
    """Return a fingerprint, a name's hash and an upright signature for each different image."""
    exact, firsts = np.unique(np.concatenate([part.exact for part in learnt]), return_index=True)
    names = np.concatenate([part.names for part in learnt])[firsts]
    looks = np.concatenate([part.signatures[:, 0] for part in learnt])[firsts].view(np.int64)
    return {"exact": torch.tensor(exact), "names": torch.tensor(names), "signatures": torch.tensor(looks)}


def merge_seen(old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the record of a model that has learnt from the images of both."""
    # A test image that was new to one run may be a copy of the other's images.
    kept = (key for key in _EMPTY if key != "test_unseen")
    return {key: torch.cat([old.get(key, _EMPTY[key]), new.get(key, _EMPTY[key])]) for key in kept}


class Copies:
    """Knows the copies and near copies of the images in a record."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        arrays = {key: tensor.numpy() for key, tensor in {**_EMPTY, **tensors}.items()}
        self._exact = np.sort(np.concatenate([arrays["exact"], arrays["test_copies"]]))
        self._unseen = np.sort(arrays["test_unseen"])
        looks, by_name = arrays["signatures"].view(np.uint64), arrays["names"].argsort(kind="stable")
        self._index, self._names, self._named = Index(looks), arrays["names"][by_name], looks[by_name]

    def among(self, exact: Hashes, looks: Words, names: Hashes) -> NDArray[np.bool_]:
        """Mark the images that are copies."""
        near = np.zeros(len(exact), bool)
        near[self._index.copies(looks)[0]] = True
        starts, ends = self._names.searchsorted(names), self._names.searchsorted(names, "right")
        for row in np.flatnonzero((names != 0) & (ends > starts) & ~near):
            namesakes = self._named[starts[row] : ends[row], None]
            if len(namesakes) <= most_copies(len(self._names)) and looks[row].any():
                near[row] = distances(namesakes, looks[row]).min() <= _MOST_BITS_IF_NAMED
        return _within(exact, self._exact) | (near & ~_within(exact, self._unseen))


class Seen:
    """The images that a run learnt from, given the tensors of its record and its model's format."""

    def __init__(self, tensors: Mapping[str, Tensor], form: PixelFormat) -> None:
        self._copies, self._form = Copies(tensors), form
        self._legacy = tensors.get("fingerprints", _NO_HASHES)

    def matches(self, chunk: Chunk) -> Tensor:
        """Mark the chunk's images that are copies or near copies of those."""
        names = name_hashes(chunk.files or [None] * len(chunk.rows))
        exact, looks = fingerprints(chunk.pixels).numpy(), signatures(chunk.pixels)
        found = torch.from_numpy(self._copies.among(exact, looks, names))
        return found | legacy_matches(chunk, self._form, self._legacy) if len(self._legacy) else found


def _within(values: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """As ``isin``, which would sort the whole record again for every chunk."""
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values)
