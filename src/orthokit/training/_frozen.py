"""A linear head on a frozen body: each image's features are computed once, and there are no steps."""

import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import seeded
from orthokit.data import Split, dealt_folds, lasting_groups
from orthokit.features import FeatureBank, HeadFit, fit_linear_head, fit_unknown_detector
from orthokit.inference import Evaluation, Scorer, Scores, place_, with_heads
from orthokit.models import build
from orthokit.training._evaluate import evaluate, score
from orthokit.training._plan import Plan
from orthokit.training._result import TrainResult

_FOLDS = 10


class Earlier(NamedTuple):
    """What a run kept of its images: their features, and the record by which their copies are known."""

    bank: FeatureBank
    seen: dict[str, Tensor]
    heads: Sequence[str]
    """The names of the classifiers that read those features."""


def fit_frozen(plan: Plan, model: nn.Module | None = None, earlier: Earlier | None = None) -> TrainResult:
    """Fit the head to the training images, and an earlier run's. With no test split, cross-validate it."""
    config, data, world = plan.config, plan.data, plan.world
    if model is None:
        with seeded(config.seed, world.device):
            model = build(config.spec.architecture, pretrained=True, factory=plan.user.model)
    place_(model.eval(), config.spec, world.device)
    start = time.perf_counter()
    spec = (
        dataclasses.replace(config.spec, heads=earlier.heads) if earlier else with_heads(config.spec, model)
    )
    bank = _bank(plan, Scorer(model, spec, features=True), earlier)
    if len(bank.classes) < len(data.classes):  # Corrected labels have emptied a class.
        data = data.with_classes(bank.classes)
    by_name = np.argsort(np.argsort(bank.classes))  # So that the order in which classes came decides nothing.
    folds = dealt_folds(bank.groups.numpy(), by_name[bank.labels.numpy()], _FOLDS, config.seed)
    fit = fit_linear_head(
        bank.features, bank.labels, torch.from_numpy(folds), balance=config.settings["balance"]
    )
    architecture = dataclasses.replace(spec.architecture, classes=len(bank.classes))
    spec = dataclasses.replace(
        spec, classes=bank.classes, architecture=architecture, temperature=fit.temperature
    )
    detector = fit_unknown_detector(bank.features, bank.labels, bank.frames, bank.groups)
    _set_head_(Scorer(model, spec, features=True), fit, data.train)
    seconds, scorer = time.perf_counter() - start, Scorer(model, spec, detector)
    if data.test:
        test = evaluate(scorer, data.test, world)
    else:
        keys = torch.from_numpy(data.train.identities.exact)
        others = (~torch.isin(bank.keys, keys)).nonzero()[:, 0]
        logits = fit.held_out[torch.cat([torch.searchsorted(bank.keys, keys), others])] / fit.temperature
        test = Evaluation.of(Scores(logits), torch.cat([data.train.labels, bank.labels[others]]))
    val = evaluate(scorer, data.val, world)
    return TrainResult(
        model=model, spec=spec, data=data, test=test, val=val, seconds=seconds, detector=detector, bank=bank
    )


def _bank(plan: Plan, scorer: Scorer, earlier: Earlier | None) -> FeatureBank:
    """Return a row for each different image. Only those that are new go through the network."""
    train, old = plan.data.train, earlier and earlier.bank
    keys = torch.from_numpy(train.identities.exact)
    known = torch.isin(keys, old.keys) if old else torch.zeros(len(keys), dtype=torch.bool)
    old_pairs = (old.keys.numpy(), old.groups.numpy(), earlier.seen) if old and earlier else None
    groups, old_groups = map(torch.from_numpy, lasting_groups(train.identities, old_pairs))
    banks = [dataclasses.replace(old, groups=old_groups)] if old else []

    def add(rows: Tensor, features: Tensor | None, frames: Tensor | None) -> None:
        assert features is not None
        assert frames is not None
        banks.append(
            FeatureBank(plan.data.classes, keys[rows], train.labels[rows], groups[rows], features, frames)
        )

    if old and known.any():
        rows = torch.searchsorted(old.keys, keys[known])
        add(known, old.features[rows], old.frames[rows])
    if not known.all():
        config = plan.config
        use_bfloat16 = config.precision == "bfloat16"
        scores = score(
            scorer, train.take(~known), plan.world, use_bfloat16=use_bfloat16, progress=config.progress
        )
        add(~known, scores.features, scores.frames)
    return banks[0].merged(*banks[1:])


@torch.no_grad()
def _set_head_(scorer: Scorer, fit: HeadFit, train: Split) -> None:
    """Write the fit into the model's classifier, or into several whose scores it averages."""
    named = map(scorer.model.get_submodule, scorer.spec.heads)
    heads = [head for head in named if isinstance(head, nn.Linear) and head.bias is not None]
    widths = [head.in_features for head in heads]
    if sum(widths) == fit.weight.shape[1]:
        for head, weight in zip(heads, fit.weight.split(widths, 1), strict=True):
            head.weight = nn.Parameter(len(heads) * weight.to(head.weight.device))
            head.bias, head.out_features = nn.Parameter(fit.bias.to(head.bias.device, copy=True)), len(weight)
        logits, features, *_ = next(scorer.scores([train.pixels(slice(1))]))
        assert features is not None
        wanted = (features.cpu() @ fit.weight.T + fit.bias) / fit.temperature
        if (logits.cpu().softmax(1) - wanted.softmax(1)).abs().max() < 1e-2:
            return
    raise InputError(
        "This network's scores are not those of one linear layer with a bias. Add --epochs, to train it."
    )
