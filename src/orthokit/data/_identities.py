"""Which images are one picture, and which must stay on one side of a cut. Labels have no say in either."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from orthokit.data._neighbours import Index, Rows, Words, most_copies
from orthokit.data._signatures import signatures
from orthokit.data.images import hashes

Hashes = NDArray[np.int64]

_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}\.\w+")
_LARGEST_CHAIN = 0.1  # Of all images, for groups that copies tie together.


class Identities(NamedTuple):
    """What tells each image from the others. A name or group of 0 is none."""

    exact: Hashes
    signatures: Words
    names: Hashes
    """Of the picture from which Roboflow made the file."""
    groups: Hashes
    pictures: Rows
    """Copies and near copies have one number."""
    families: Rows
    """Pictures and groups that a cut keeps together have one number, which is their place in every cut."""

    def take(self, positions: Any) -> "Identities":
        """Return those of some images."""
        return Identities._make(column[positions] for column in self)


def identify(
    batches: Iterable[Tensor],
    exact: Hashes,
    keys: Hashes,
    files: Sequence[Path] | None,
    groups: NDArray[Any] | None,
) -> Identities:
    """Find the copies among some images, given their fingerprints and the keys that rank them."""
    count = len(exact)
    looks = np.concatenate([signatures(batch) for batch in batches])
    names = name_hashes(files) if files else np.zeros(count, np.int64)
    group_hashes = np.zeros(count, np.int64) if groups is None else _text_hashes(map(str, groups))
    # In order of fingerprint, so that the order of the images decides nothing.
    _, firsts, distinct = np.unique(exact, return_index=True, return_inverse=True)
    limit = most_copies(len(firsts))
    near = Index(looks[firsts, 0]).copies(looks[firsts], own=True)
    pictures, chained = _joined(np.arange(len(firsts)), *near, limit)
    looks[chained[distinct]] = 0  # Frames from one camera, say: here looking alike proves nothing.
    named, namesakes = _alike(names)
    pictures = _joined(pictures, distinct[named], distinct[namesakes], limit)[0][distinct]
    families = _families(pictures, group_hashes)
    ranks = _ranks(families, keys, group_hashes, exact)
    return Identities(exact, looks, names, group_hashes, pictures, ranks)


def name_hashes(files: Iterable[Path | None]) -> Hashes:
    """Return a hash of NAME for each file called ``NAME.rf.HASH.jpg``, and 0 for the others."""
    found = (_ROBOFLOW_NAME.fullmatch(file.name) if file else None for file in files)
    return _text_hashes(match[1] if match else "" for match in found)


def _text_hashes(texts: Iterable[str]) -> Hashes:
    found = hashes(text.encode(errors="surrogatepass") for text in texts).numpy()
    return np.where(found == hashes([b""]).item(), 0, found)


def _alike(values: Hashes) -> tuple[Rows, Rows]:
    """Pair each row with the first that has its value, unless that is 0."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    rows = np.flatnonzero(values)
    return rows, firsts[inverse[rows]]


def components(count: int, some: Rows, others: Rows) -> Rows:
    """Number the connected components of ``count`` nodes, given the two ends of each link."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(some), bool), (some, others)), (count, count))
    return connected_components(links, directed=False)[1]


def _joined(sets: Rows, some: Rows, others: Rows, limit: float) -> tuple[Rows, NDArray[np.bool_]]:
    """Unite the sets of paired rows. Those whose union would pass the limit stay apart, and are marked."""
    count = len(sets)
    unions = components(count, sets[some], sets[others])[sets]
    chained = np.bincount(unions)[unions] > limit
    return np.unique(np.where(chained, sets + count, unions), return_inverse=True)[1], chained


def _families(pictures: Rows, groups: Hashes) -> Rows:
    """Groups are never parted. Copies tie them together, unless a blank frame in each would tie all."""
    if not groups.any():
        return pictures
    count = len(pictures)
    loose = _alike(np.where(groups == 0, pictures + 1, 0))
    families = _joined(_joined(np.arange(count), *_alike(groups), count)[0], *loose, count)[0]
    limit = max(_LARGEST_CHAIN * count, most_copies(count))
    return _joined(families, *_alike(pictures + 1), limit)[0]


def _ranks(families: Rows, keys: Hashes, groups: Hashes, exact: Hashes) -> Rows:
    """Number the families in a random order in which each one's place depends on nothing but itself."""
    lowest = np.full((2, families.max(initial=-1) + 1), np.iinfo(np.int64).max)
    # Keys are positive, so a group ranks by its name, and stays put as it gains images.
    np.minimum.at(lowest[0], families, np.where(groups == 0, keys, -np.abs(groups)))
    np.minimum.at(lowest[1], families, exact)
    # Hashed again, or large families, having lower minima, would come first.
    draws = hashes(lowest[0].astype("<i8")[:, None]).numpy()
    return np.lexsort((lowest[1], draws)).argsort()[families]
