"""An ``(inputs, labels)`` pair or a loader, read as batches of tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of

Data = tuple[Any, Any] | Iterable[Any]
"""An ``(inputs, labels)`` pair, or a loader of such batches."""

_BATCH_ENTRIES = 2**20


@dataclass(frozen=True)
class OnDemand:
    """Inputs too many to hold, for the first place of a pair. ``read(rows)`` makes those asked for."""

    read: Callable[[Tensor], Tensor]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, key: int | slice | Tensor) -> Tensor:
        rows = key if isinstance(key, Tensor) else torch.tensor(range(self.count)[key])
        inputs = self.read(rows.flatten())
        return inputs.unflatten(0, rows.shape) if rows.ndim else inputs[0]


def is_pair(data: Data) -> bool:
    """Return whether the data is one pair, or inputs alone, and not a sequence of batches."""
    if isinstance(data, tuple | list) and len(data) == 2:
        return isinstance(data[0], OnDemand) or hasattr(data[0], "shape")
    return isinstance(data, Tensor)


def read_batches(data: Data) -> Iterator[tuple[Any, Tensor]]:
    """Yield the inputs and targets of each batch that has samples. A pair is one batch.

    Targets are on the CPU, and empty if the batch has none.
    """
    for batch in [data] if is_pair(data) else data:
        if isinstance(batch, Mapping):
            raise InputError(
                "Expected batches of (inputs, labels), not dictionaries. Pass a generator of pairs."
            )
        inputs, *rest = [batch] if isinstance(batch, Tensor) else batch
        inputs = inputs if isinstance(inputs, OnDemand) else torch.as_tensor(inputs).detach()
        if len(inputs):
            yield inputs, torch.as_tensor(rest[0]).cpu() if rest else torch.empty(0)


def batches_of(data: Data, model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield labelled batches with the inputs on the model's device. A pair is cut into several."""
    for inputs, targets in read_batches(data):
        if len(inputs) != len(targets):
            raise InputError(f"There are {len(inputs)} inputs and {len(targets)} labels. Give one for each.")
        size = max(2, _BATCH_ENTRIES // max(1, inputs[:1].numel())) if is_pair(data) else len(inputs)
        for start in range(0, len(inputs), size):
            yield inputs[start : start + size].to(device_of(model)), targets[start : start + size]


def class_indices(targets: Tensor, count: int) -> Tensor:
    """Return the class of each of ``count`` samples, from indices, a column of them, or probabilities."""
    if targets.ndim == 2 and targets.shape[1] > 1:
        if (targets < 0).any() or not ((targets.float().sum(1) - 1).abs() < 0.02).all():
            raise InputError(
                f"The rows of these {list(targets.shape)} labels do not sum to 1, as with multi-hot labels. "
                "Give one class for each sample."
            )
        targets = targets.to(torch.promote_types(targets.dtype, torch.uint8)).argmax(1)
    targets = targets.squeeze(1) if targets.ndim == 2 else targets
    if targets.shape != (count,) or not (targets == targets.long()).all():
        raise InputError(
            f"Expected one whole-number label for each of {count} inputs, not {targets.dtype} labels of "
            f"shape {list(targets.shape)}."
        )
    return targets.long()
