"""What a classifier makes of labelled data: its latents, its margins, and the labels that it doubts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.batches import batches_of, class_indices
from orthokit._core.errors import InputError
from orthokit._core.isolation import hooked, observing
from orthokit.analysis._separation import Separation, class_separation
from orthokit.heads import CodeHead, find_classifiers, scores_of
from orthokit.operators import check_weights, pool_features


@dataclass(frozen=True)
class Survey:
    """A latent is a code head's, or else the input of the classifier. Everything is on the CPU."""

    labels: Tensor
    predicted: Tensor
    margins: Tensor
    """The probability of each sample's label less that of the likeliest other class, from -1 to 1."""
    misfit: Tensor
    """Each sample's root mean square distance from its code, or without a code head its cross-entropy."""
    rows: Tensor
    """The samples whose ``latents`` were kept: all of them, or a random choice."""
    latents: Tensor
    mean_latents: Tensor
    """One for each class, over all samples. It is zero for a class that has none."""
    codes: Tensor | None

    def suspects(self, count: int = 20) -> Tensor:
        """Return the positions of the samples furthest from their label, which may well be wrong."""
        return self.misfit.topk(min(count, len(self.misfit))).indices

    def separation(self) -> Separation:
        """Return how far apart the classes' latents lie."""
        return class_separation(self.latents, self.labels[self.rows])


def survey(model: nn.Module, data: tuple[Tensor, Tensor] | Iterable[Any], *, keep: int = 10_000) -> Survey:
    """Run a classifier over an ``(inputs, labels)`` pair or a loader, holding at most ``keep`` latents.

    Positions count samples in the order in which they came, so give a loader that does not shuffle.

    >>> model = nn.Linear(2, 2)
    >>> model.weight.data, model.bias.data = 9 * torch.eye(2), torch.zeros(2)
    >>> survey(model, (torch.eye(2).repeat(2, 1), torch.tensor([0, 1, 1, 1]))).suspects(1).tolist()
    [2]
    """
    check_weights(model)
    columns: list[tuple[Tensor, ...]] = []
    held: list[tuple[Tensor, ...]] = []
    generator, seen, sums = torch.Generator().manual_seed(0), 0, None
    for latents, scores, labels, codes in _read(model, data):
        if not 0 <= labels.min() <= labels.max() < scores.shape[1]:
            raise InputError(
                f"The model has {scores.shape[1]} classes, but the data has label {labels.max()}."
            )
        probabilities = scores.softmax(1)
        own = probabilities.gather(1, labels[:, None])[:, 0]
        margins = own - probabilities.scatter(1, labels[:, None], 0).amax(1)
        if codes is None:
            misfit = nn.functional.cross_entropy(scores, labels, reduction="none")
        else:
            misfit = (latents - codes[labels]).square().mean(1).sqrt()
        columns.append((labels, scores.argmax(1), margins, misfit))
        sums = latents.new_zeros(scores.shape[1], latents.shape[1]).double() if sums is None else sums
        sums.index_add_(0, labels, latents.double())
        held.append((torch.rand(len(labels), generator=generator), seen + torch.arange(len(labels)), latents))
        seen += len(labels)
        if sum(len(keys) for keys, _, _ in held) > 2 * keep:
            held = [_lowest_keys(held, keep)]
    if sums is None:
        raise InputError("The data is empty. Pass a loader or an (inputs, labels) pair with some samples.")
    labels, predicted, margins, misfit = map(torch.cat, zip(*columns, strict=True))
    means = sums / labels.bincount(minlength=len(sums)).clamp_min(1)[:, None]
    _, rows, latents = _lowest_keys(held, keep)
    return Survey(labels, predicted, margins, misfit, rows, latents, means.float(), codes)


def _read(model: nn.Module, data: Any) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Yield each batch's latents, scores, labels and the codes. Several heads' latents stand side by side."""
    found: dict[Any, Tensor] = {}

    def record(head: nn.Module, arguments: tuple[Tensor, ...], _: Tensor) -> None:
        features = head.latent(arguments[0]) if isinstance(head, CodeHead) else arguments[0]
        found[head] = pool_features(head, features, len(inputs)).float().cpu()

    heads = None
    for inputs, labels in batches_of(data, model):
        with observing(model):
            heads = heads or [classifier.module for classifier in find_classifiers(model, inputs[:2].clone())]
            with hooked(heads, record):
                scores = scores_of(model(inputs))[0].float().cpu()
        coded = all(isinstance(head, CodeHead) for head in found)
        codes = torch.cat([head.codes for head in found], 1).float().cpu() if coded else None
        yield torch.cat(list(found.values()), 1), scores, class_indices(labels, len(inputs)), codes


def _lowest_keys(held: list[tuple[Tensor, ...]], count: int) -> tuple[Tensor, ...]:
    columns = [torch.cat(column) for column in zip(*held, strict=True)]
    chosen = columns[0].argsort()[:count].sort().values
    return tuple(column[chosen] for column in columns)
