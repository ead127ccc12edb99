"""Groups and folds that are the same whether the images came at once or a few at a time."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from orthokit.data._cuts import fold_numbers
from orthokit.data._identities import Hashes, Identities, components
from orthokit.data._neighbours import Index, most_copies
from orthokit.data.images import hashes


def lasting_groups(
    new: Identities, earlier: tuple[Hashes, Hashes, Mapping[str, Tensor]] | None = None
) -> tuple[Hashes, Hashes]:
    """Return a hash that each image shares with its copies and its group, and those of earlier images.

    ``earlier`` holds those images' sorted fingerprints, their groups, and the record of their run.
    """
    own, old = np.where(new.groups != 0, new.groups, new.exact), np.empty(0, np.int64)
    _, firsts, families = np.unique(new.families, return_index=True, return_inverse=True)
    links = [(own, own[firsts][families])]
    if earlier is not None:
        keys, old, seen = earlier
        exact, names = seen["exact"].numpy(), seen["names"].numpy()
        rows, copies = Index(seen["signatures"].numpy().view(np.uint64)).copies(new.signatures)
        pairs = [(own, new.exact), (own[rows], exact[copies])]
        distinct, places, counts = np.unique(names, return_index=True, return_counts=True)
        named = np.isin(new.names, distinct[(distinct != 0) & (counts <= most_copies(len(names)))])
        pairs.append((own[named], exact[places[distinct.searchsorted(new.names[named])]]))
        for groups, prints in pairs:
            known = np.isin(prints, keys)
            links.append((groups[known], old[keys.searchsorted(prints[known])]))
    nodes = np.union1d(own, old)
    ends = tuple(nodes.searchsorted(np.concatenate(side)) for side in zip(*links, strict=True))
    unions = components(len(nodes), *ends)
    lowest = nodes[np.unique(unions, return_index=True)[1]][unions]
    return lowest[nodes.searchsorted(own)], lowest[nodes.searchsorted(old)]


def dealt_folds(groups: Hashes, labels: NDArray[np.int64], k: int, seed: int) -> NDArray[np.intp]:
    """Deal the groups into at most ``k`` stratified folds, in an order that the seed decides."""
    draws = hashes(np.stack([groups, np.full_like(groups, seed)], 1).astype("<i8")).numpy()
    return fold_numbers(np.unique(draws, return_inverse=True)[1], labels, k)
