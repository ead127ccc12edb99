"""A sample of the data in which every class is equally common, however the data is ordered."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, SequentialSampler

from orthokit._core.batches import Data, OnDemand, class_indices, is_pair, read_batches
from orthokit._core.errors import InputError
from orthokit.heads import scores_of

# An endless loader is read this far.
_LONGEST_READ = 2_000_000


@dataclass(frozen=True)
class Sample:
    """Rows of ``source``, ordered so that every leading part is as balanced as the whole."""

    source: Tensor | OnDemand
    rows: Tensor
    labels: Tensor
    like: Tensor
    """A tensor with the device and type that the model expects."""

    def __len__(self) -> int:
        return len(self.rows)

    def inputs(self, positions: slice | Tensor) -> Tensor:
        """Return some of the sample, ready for the model."""
        return _for_model(self.source[self.rows[positions]], self.like)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the whole sample as inputs and labels."""
        for start in range(0, len(self), size):
            part = slice(start, start + size)
            yield self.inputs(part), self.labels[part].to(self.like.device)


def draw(data: Data, size: int, model: nn.Module, *, every_class: bool = False) -> Sample:
    """Return up to ``size`` samples, drawn with torch's global generator.

    With ``every_class``, the labels are exactly the model's classes, and ``size`` grows to hold two of each.
    """
    like = next(model.parameters())
    if isinstance(data, Dataset):
        data = DataLoader(data, 64)
    pair = is_pair(data)
    loader, shuffled = _shuffled(data)
    batches = (
        (inputs, _labels(targets, len(inputs), every_class)) for inputs, targets in read_batches(loader)
    )
    if (first := next(batches, None)) is None:
        raise InputError("The data is empty. Pass a loader or an (inputs, labels) pair with some samples.")
    classes = scores_of(model(_for_model(first[0][:2], like)))[0].shape[-1] if every_class else 0
    size = max(size, 2 * classes)
    source, labels = first if pair else _read(itertools.chain([first], batches), size, classes, shuffled)
    if every_class:
        _require_classes(labels, classes)
    rows = balanced_order(labels, torch.rand(len(labels)))[:size]
    sample = Sample(source, rows, labels[rows], like)
    some = sample.inputs(slice(256))
    if (some == some[0]).all():
        raise InputError("All the inputs are the same, so they say nothing about the data. Check the loader.")
    return sample


def _for_model(inputs: Tensor, like: Tensor) -> Tensor:
    # Token ids stay integers; bytes are pixels.
    tokens = not inputs.is_floating_point() and inputs.dtype != torch.uint8
    inputs = inputs.to(like.device, inputs.dtype if tokens else like.dtype)
    if not inputs.isfinite().all():
        raise InputError("The inputs hold NaN or infinity. Remove or fill in those samples.")
    return inputs


def _require_classes(labels: Tensor, count: int) -> None:
    present = set(labels.unique().tolist())
    if outside := sorted(present - set(range(count))):
        raise InputError(f"The model has {count} classes, but the data has labels {outside[:5]}.")
    if missing := sorted(set(range(count)) - present):
        raise InputError(
            f"The model has {count} classes, but the data has no sample of {missing[:5]}. "
            "Pass data that holds every class."
        )


def balanced_order(labels: Tensor, keys: Tensor) -> Tensor:
    """Order rows as each class's lowest key, then each class's second lowest, and so on."""
    by_key = keys.argsort()
    ordered, by_class = labels[by_key].sort(stable=True)
    rank = torch.empty_like(by_class)
    rank[by_class] = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return by_key[rank.argsort(stable=True)]


def _read(
    batches: Iterable[tuple[Tensor, Tensor]], size: int, classes: int, shuffled: bool
) -> tuple[Tensor, Tensor]:
    """Read batches in bounded memory, dropping the rows that a balanced sample cannot need.

    Shuffled batches are read only until they have given twice ``size`` samples, and ``classes`` labels.
    """
    kept: list[tuple[Tensor, ...]] = []
    held = seen = 0
    present: set[int] = set()
    for inputs, labels in batches:
        kept.append((inputs.to("cpu", copy=True), labels, torch.rand(len(labels))))
        held, seen = held + len(labels), seen + len(labels)
        present.update(labels.tolist())
        if held >= 2 * size:
            inputs, labels, keys = map(torch.cat, zip(*kept, strict=True))
            rows = balanced_order(labels, keys)[:size]
            kept, held = [(inputs[rows], labels[rows], keys[rows])], size
        if seen >= (2 * size if shuffled and len(present) >= classes else _LONGEST_READ):
            break
    inputs, labels, _ = map(torch.cat, zip(*kept, strict=True))
    return inputs, labels


def _shuffled(loader: Iterable[Any]) -> tuple[Iterable[Any], bool]:
    """Return a shuffled copy of a plain ``DataLoader``, which leaves the loader's own generator alone."""
    if (
        type(loader) is DataLoader
        and loader.batch_size
        and type(loader.sampler) in (SequentialSampler, RandomSampler)
        and len(loader) > 0
    ):
        settings = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
        shared = {name: getattr(loader, name) for name in settings}
        return DataLoader(loader.dataset, loader.batch_size, shuffle=True, **shared), True
    return loader, False


def _labels(targets: Tensor, count: int, need_classes: bool) -> Tensor:
    """Return a batch's classes. Unless they are needed, other targets count as one class."""
    try:
        return class_indices(targets, count)
    except InputError as error:
        if need_classes:
            raise InputError(f"{error} from_data_(..., head=False) and lsuv_ need no labels.") from None
        return torch.zeros(count, dtype=torch.long)
