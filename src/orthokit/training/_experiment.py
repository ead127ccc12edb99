"""One run in memory: start a model, train it and test it."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orthokit import init
from orthokit.data import Normaliser, Split
from orthokit.heads import CodeEnsemble
from orthokit.isolation import seeded
from orthokit.models import build
from orthokit.training._loop import Row, fit
from orthokit.training._metrics import accuracy_figures, probabilities
from orthokit.training._plan import Plan

# Entries of the normalised images that an initialiser chooses from: 1 GiB.
_POOL_ENTRIES = 2**28


@dataclass(frozen=True)
class Outcome:
    """A trained model and its record."""

    model: nn.Module
    metrics: dict[str, Any]
    history: list[Row]


def run_experiment(plan: Plan, model: nn.Module | None = None) -> Outcome:
    """Train and test the plan's model, or another that takes the same input."""
    data, device = plan.data, plan.device
    normaliser = plan.blueprint.normaliser().to(device)
    train, val = data.train.to(device), data.val.to(device)
    history: list[Row] = []
    kept = []
    with seeded(plan.options.seed, device), torch.enable_grad():
        if model is None:
            model = build(plan.blueprint.architecture, pretrained=plan.recipe.pretrained)
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        start = time.perf_counter()
        members = list(model.members) if isinstance(model, CodeEnsemble) else [model]
        for number, member in enumerate(members):
            _initialise(member, normaliser, train, plan)
            rows, epoch = fit(member, normaliser, train, val, plan)
            history += [{"member": number + 1} | row for row in rows] if len(members) > 1 else rows
            kept.append(epoch)
        seconds = time.perf_counter() - start
    # In float32, as a loaded model predicts.
    test = accuracy_figures(probabilities(model, normaliser, data.test.pixels), data.test.labels)
    check = accuracy_figures(probabilities(model, normaliser, val.pixels), data.val.labels) if val else {}
    metrics = {
        "test_accuracy": test["accuracy"],
        "balanced_test_accuracy": test["balanced_accuracy"],
        "calibration_error": test["calibration_error"],
        "validation_accuracy": check.get("accuracy"),
        "validation_calibration_error": check.get("calibration_error"),
        "seconds": seconds,
        "kept_epoch": max(kept),
        "images": {"train": len(data.train), "val": len(data.val), "test": len(data.test)},
        "classes": data.classes,
    }
    return Outcome(model.eval(), metrics, history)


def _initialise(model: nn.Module, normaliser: Normaliser, train: Split, plan: Plan) -> None:
    method, seed = plan.options.init, int(torch.randint(2**31, ()))
    if method == "default" or (plan.recipe.pretrained and plan.options.head == "osl"):
        return
    if method == "orthogonal":
        init.orthogonal_(model, seed=seed)
        return
    shape = torch.Size(plan.blueprint.architecture.input_shape)
    size = max(len(plan.data.classes), min(5000, _POOL_ENTRIES // shape.numel()))
    rows = init.balanced_order(train.labels.cpu(), torch.rand(len(train)))[:size]
    pool = normaliser(train.pixels[rows]), train.labels[rows]
    if method == "sup-walsh":
        init.sup_walsh_(model, pool, seed=seed, progress=plan.options.progress)
    elif method == "lsuv":
        init.lsuv_(model, pool, seed=seed)
    elif plan.recipe.pretrained:
        init.fit_head_(model, pool, seed=seed)
    else:
        init.from_data_(model, pool, seed=seed)
