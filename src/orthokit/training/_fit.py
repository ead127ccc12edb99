"""One run in memory: start a model, train it and test it."""

import dataclasses
import inspect
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orthokit import init
from orthokit._core.isolation import seeded
from orthokit._core.registry import INITIALISERS, lookup
from orthokit.config.run_config import ModelSpec
from orthokit.heads import CodeEnsemble, head_kind
from orthokit.inference import Evaluation, Scorer
from orthokit.models import build
from orthokit.training._checkpoint import Checkpointer
from orthokit.training._evaluate import calibrate_, evaluate
from orthokit.training._loop import Row, TrainState, fit
from orthokit.training._plan import Plan

# A head that no training follows is fitted to this many images at most.
_MOST_FITTED = 50_000


@dataclass(frozen=True)
class TrainResult:
    """A trained model and its record."""

    model: nn.Module
    metrics: dict[str, Any]
    history: list[Row]
    test: Evaluation
    spec: ModelSpec
    """The plan's, with the temperature that was fitted."""


def run_experiment(
    plan: Plan, model: nn.Module | None = None, checkpointer: Checkpointer | None = None
) -> TrainResult:
    """Train and test the plan's model, or another that takes the same input."""
    model, progress = train_model(plan, model, checkpointer)
    data, scorer = plan.data, Scorer(model, plan.config.spec)
    # In float32, as a loaded model predicts.
    val, test = calibrate_(scorer, data.val, plan.world), evaluate(scorer, data.test, plan.world)
    figures, check = test.metrics(), val.metrics() if data.val else {}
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
    return TrainResult(
        model,
        metrics,
        progress.history,
        test,
        dataclasses.replace(plan.config.spec, temperature=scorer.temperature),
    )


def train_model(
    plan: Plan, model: nn.Module | None = None, checkpointer: Checkpointer | None = None
) -> tuple[nn.Module, TrainState]:
    """Return the trained model, in evaluation mode, without a look at the test split."""
    device, checkpointer, plan = plan.world.device, checkpointer or Checkpointer(), plan.on_device()
    with seeded(plan.config.seed, device), torch.enable_grad():
        if model is None:
            model = build(
                plan.config.spec.architecture, pretrained=plan.config.pretrained and not checkpointer.started
            )
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        progress = checkpointer.restore(model)
        members = list(model.members) if isinstance(model, CodeEnsemble) else [model]
        for number in range(progress.member, len(members)):
            if number > progress.member:
                progress = TrainState(number, 0, progress.seconds, progress.history, progress.kept_epoch)
            if progress.step == 0:
                start = time.perf_counter()
                _initialise(members[number], plan, hash((plan.config.seed, number)) % 2**63)
                progress.seconds += time.perf_counter() - start
            fit(members[number], plan, progress, lambda get: checkpointer.maybe_save(model, get))
    return model.eval(), progress


def _initialise(model: nn.Module, plan: Plan, seed: int) -> None:
    config, data = plan.config, plan.training_pair()
    if config.init != "default" and not config.pretrained:
        initialiser = lookup(INITIALISERS, config.init)
        offered, taken = (
            {"data": data, "progress": config.progress},
            inspect.signature(initialiser).parameters,
        )
        initialiser(model, seed=seed, **{name: offered[name] for name in offered.keys() & taken})
    elif config.init != "default" and head_kind(config.spec.architecture.head).fittable:
        init.fit_head_(model, data, samples=5000 if config.epochs else _MOST_FITTED, seed=seed)
