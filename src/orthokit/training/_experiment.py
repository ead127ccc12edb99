"""One run in memory: start a model, train it and test it."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orthokit import init
from orthokit._core.isolation import seeded
from orthokit.heads import CodeEnsemble
from orthokit.models import build
from orthokit.training._loop import Progress, Row, fit
from orthokit.training._metrics import Answers, answer
from orthokit.training._plan import Blueprint, Plan
from orthokit.training._resume import Journal

# A head that no training follows is fitted to this many images at most.
_MOST_FITTED = 50_000


@dataclass(frozen=True)
class Outcome:
    """A trained model and its record."""

    model: nn.Module
    metrics: dict[str, Any]
    history: list[Row]
    test: Answers
    blueprint: Blueprint
    """The plan's, with the temperature that was fitted."""


def run_experiment(plan: Plan, model: nn.Module | None = None, journal: Journal | None = None) -> Outcome:
    """Train and test the plan's model, or another that takes the same input."""
    model, progress = train_model(plan, model, journal)
    data, scorer = plan.data, plan.blueprint.scorer(model).calibrated(plan.data.val, plan.team)
    # In float32, as a loaded model predicts.
    test, val = answer(scorer, data.test, plan.team), answer(scorer, data.val, plan.team)
    figures, check = test.figures(), val.figures() if data.val else {}
    metrics = {
        "test_accuracy": figures["accuracy"],
        "balanced_test_accuracy": figures["balanced_accuracy"],
        "calibration_error": figures["calibration_error"],
        "validation_accuracy": check.get("accuracy"),
        "validation_calibration_error": check.get("calibration_error"),
        "seconds": progress.seconds,
        "kept_epoch": progress.kept_epoch,
        "images": {"train": len(data.train), "val": len(data.val), "test": len(data.test)},
        "test_images_in_training": len(data.leaks()),
        "unreadable_images": len(data.unreadable),
        "classes": data.classes,
    }
    return Outcome(
        model,
        metrics,
        progress.history,
        test,
        dataclasses.replace(plan.blueprint, temperature=scorer.temperature),
    )


def train_model(
    plan: Plan, model: nn.Module | None = None, journal: Journal | None = None
) -> tuple[nn.Module, Progress]:
    """Return the trained model, in evaluation mode, without a look at the test split."""
    device, journal, plan = plan.team.device, journal or Journal(), plan.near()
    with seeded(plan.options.seed, device), torch.enable_grad():
        if model is None:
            model = build(
                plan.blueprint.architecture, pretrained=plan.recipe.pretrained and not journal.started
            )
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        progress = journal.restore(model)
        members = list(model.members) if isinstance(model, CodeEnsemble) else [model]
        for number in range(progress.member, len(members)):
            if number > progress.member:
                progress = Progress(number, 0, progress.seconds, progress.history, progress.kept_epoch)
            if progress.step == 0:
                start = time.perf_counter()
                _initialise(members[number], plan, hash((plan.options.seed, number)) % 2**63)
                progress.seconds += time.perf_counter() - start
            fit(members[number], plan, progress, lambda get: journal.offer(model, get))
    return model.eval(), progress


def _initialise(model: nn.Module, plan: Plan, seed: int) -> None:
    method, data = plan.options.init, plan.training_pair()
    if method == "default" or (plan.recipe.pretrained and plan.options.head == "osl"):
        return
    if method == "orthogonal":
        init.orthogonal_(model, seed=seed)
    elif method == "sup-walsh":
        init.sup_walsh_(model, data, seed=seed, progress=plan.shows_progress)
    elif method == "lsuv":
        init.lsuv_(model, data, seed=seed)
    elif plan.recipe.pretrained:
        init.fit_head_(model, data, samples=5000 if plan.recipe.epochs else _MOST_FITTED, seed=seed)
    else:
        init.from_data_(model, data, seed=seed)
