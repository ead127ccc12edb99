"""Each image's features, from which a frozen body's head is fitted again without the images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orthokit._core.errors import InputError

_COLUMNS = ("keys", "labels", "groups", "features", "frames")


@dataclass(frozen=True, eq=False)
class FeatureBank:
    """One row for each image, on the CPU. A bank never changes: its methods return another."""

    classes: list[str]
    keys: Tensor
    """An int64 that identifies the image, such as a hash of its pixels."""
    labels: Tensor
    groups: Tensor
    """An int64 that an image shares with its copies, and that means the same in every bank."""
    features: Tensor
    frames: Tensor
    """From :func:`frame_statistics`."""

    def __post_init__(self) -> None:
        lengths = {name: len(column) for name, column in self.tensors().items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"A feature bank's columns must be equally long, not {lengths}.")
        if ((self.labels < 0) | (self.labels >= len(self.classes))).any():
            raise InputError(f"A feature bank's labels must number its {len(self.classes)} classes from 0.")

    def tensors(self) -> dict[str, Tensor]:
        """Return what to store. ``FeatureBank(classes, **tensors)`` is the same bank."""
        return {name: getattr(self, name) for name in _COLUMNS}

    def merged(self, *newer: "FeatureBank") -> "FeatureBank":
        """Return all the banks' images once each, in the order of their keys.

        The last row with a key replaces the others, which corrects a label. Classes are matched by name: new
        ones follow the old, and those left with no image are dropped. So the rows, and every fit to them,
        are the same however the images were divided among banks. ``merged()`` puts one bank in that order.
        """
        banks = (self, *newer)
        if len(widths := {bank.features.shape[1] for bank in banks}) > 1:
            raise InputError(f"Features of widths {sorted(widths)} come from different models.")
        classes = list(dict.fromkeys(name for bank in banks for name in bank.classes))
        numbers = {name: number for number, name in enumerate(classes)}
        columns = {name: torch.cat([getattr(bank, name) for bank in banks]) for name in _COLUMNS}
        columns["labels"] = torch.cat(
            [torch.tensor([numbers[name] for name in bank.classes])[bank.labels] for bank in banks]
        )
        keys, order = columns["keys"].sort(stable=True)
        last = keys.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
        columns = {name: column[order[last]] for name, column in columns.items()}
        present, columns["labels"] = columns["labels"].unique(return_inverse=True)
        return FeatureBank([classes[number] for number in present.tolist()], **columns)
