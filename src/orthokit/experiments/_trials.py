"""Running a comparison's arms: each one's search, then its seeds."""

import base64
import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orthokit._core.errors import Diverged
from orthokit._core.progress import progress_bar
from orthokit.data import Split
from orthokit.experiments._arms import BASELINE, candidates
from orthokit.experiments._cache import ResultCache
from orthokit.experiments._statistics import Difference, paired_difference
from orthokit.experiments._tuning import Result, Settings, tune_and_repeat
from orthokit.inference import Evaluation, Scorer, class_weights
from orthokit.training import Plan, calibrate, evaluate, train_model

Folds = list[tuple[Split, Split]]
_FEWEST_VALIDATED, _FOLDS = 100, 3


@dataclass(frozen=True)
class Arm:
    """One way of training. Accuracies are means over the seeds, and with ``balance`` over the classes."""

    name: str
    settings: dict[str, Any]
    """What its search chose."""
    validation_accuracy: float
    test_accuracy: float
    difference: Difference | None
    """From the baseline's test accuracy, in points, with its ``verdict``."""
    seconds: float
    diverged: int
    """How many of its runs diverged. They count as wrong on every image."""


def search_folds(plan: Plan, search_runs: int) -> Folds:
    """Return folds to choose settings on, if there is a search and too little to validate on."""
    if len(plan.data.val) >= _FEWEST_VALIDATED or plan.legacy or search_runs == 1:
        return []
    return plan.data.folds(min(_FOLDS, len(np.unique(plan.data.train.identities.families))))


def run_arms(
    plan: Plan,
    arms: dict[str, Settings],
    search_runs: int,
    seeds: int,
    cache: ResultCache,
    *,
    deadline: float,
    progress: bool,
) -> tuple[list[Arm], Settings, int]:
    """Return each arm's result, the options of the run to ship, and how many seeds there was time for."""
    folds, plan, first = search_folds(plan, search_runs), plan.on_device(), plan.config.seed + 1
    with progress_bar("Comparing", len(arms) * (search_runs + seeds), show=progress) as advance:

        def trial(_: str, settings: Settings, seed: int | None) -> Result:
            test = seed is not None
            varied = plan.with_options(**settings | ({"seed": seed} if test else {}))
            # Version 0.2 saved plain accuracies even with --balance, and those must not be taken up.
            key = [varied.config.settings, test, *(["balanced"] if plan.config.settings["balance"] else [])]
            result = cache.get(key, functools.partial(_trial, varied, [] if test else folds, test))
            advance()
            return result

        # The search's own seed is left out: the choice was made on its luck.
        searches = {name: candidates(plan, arm)[:search_runs] for name, arm in arms.items()}
        tuned = tune_and_repeat(searches, trial, _in_time(range(first, first + seeds), deadline))
        judged = {
            name: [trial(name, one.settings, None)] if folds else one.runs for name, one in tuned.items()
        }
    correct = {name: _credit(one.runs, "right", plan.data.test.labels, plan) for name, one in tuned.items()}
    results = [
        Arm(
            name,
            settings,
            float(np.mean([run["validation"][0] for run in judged[name]])),
            float(correct[name].mean()),
            None
            if name == BASELINE
            else paired_difference(100 * correct[name], 100 * correct[BASELINE], len(arms) - 1),
            float(np.mean([run["seconds"] for run in runs])),
            sum(not run["right"] for run in runs),
        )
        for name, (settings, runs) in tuned.items()
    ]
    leader = _leader(
        judged,
        np.concatenate([held.labels.cpu() for _, held in folds or [(plan.data.train, plan.data.val)]]),
        plan,
    )
    runs = judged[leader]
    seed = first + max(range(len(runs)), key=lambda number: runs[number]["validation"])
    return results, tuned[leader].settings | {"seed": seed}, len(tuned[leader].runs)


def _in_time(seeds: range, deadline: float) -> Iterator[int]:
    """Yield two seeds, and more for as long as another round and the final run would end in time."""
    took = 0.0
    for number, seed in enumerate(seeds):
        if number >= 2 and time.perf_counter() + 1.3 * took > deadline:
            return
        start = time.perf_counter()
        yield seed
        took = time.perf_counter() - start


def _leader(judged: dict[str, list[Result]], labels: Any, plan: Plan) -> str:
    """Return the arm that is furthest ahead on validation beyond noise, or else the baseline."""
    by_image = all("val_right" in run for runs in judged.values() for run in runs)
    scores = {
        name: _credit(runs, "val_right", labels, plan) if by_image else [run["validation"][0] for run in runs]
        for name, runs in judged.items()
    }
    gaps = {
        name: paired_difference(np.squeeze(own), np.squeeze(scores[BASELINE]), max(1, len(scores) - 1))
        for name, own in scores.items()
    }
    return max(
        (name for name in gaps if gaps[name].verdict == "better"), key=gaps.__getitem__, default=BASELINE
    )


def _trial(plan: Plan, folds: Folds, test: bool) -> dict[str, Any]:
    parts, seconds = [], 0.0
    for one in [plan.with_data(train=train, val=val) for train, val in folds] or [plan]:
        try:
            # A fold's images must not choose its epoch.
            model, state = train_model(one.with_options(keep="last") if folds else one)
        except Diverged:
            return {"validation": [0.0, -math.inf], "seconds": 0.0, "right": "", "val_right": ""}
        spec, some, scores = calibrate(model, plan.config.spec, one.data.val, plan.world)
        whole = len(some) == len(one.data.val)
        parts.append(
            Evaluation.of(scores, some.labels)
            if whole
            else evaluate(Scorer(model, spec), one.data.val, plan.world)
        )
        seconds += state.seconds
    val = Evaluation.cat(parts)
    weights = class_weights(val.labels) if plan.config.settings["balance"] else 1.0
    result = {
        "validation": [(weights * val.correct.double()).mean().item(), -(weights * val.loss).mean().item()],
        "seconds": seconds,
        "val_right": _packed(val.correct),
    }
    if test:
        result["right"] = _packed(evaluate(Scorer(model, spec), plan.data.test, plan.world).correct)
    return result


def _packed(correct: Tensor) -> str:
    return base64.b64encode(np.packbits(correct).data).decode()


def _credit(runs: list[Result], key: str, labels: Any, plan: Plan) -> NDArray[np.float64]:
    """Return ``(runs, images)`` scores whose mean is the accuracy, or with ``balance`` the balanced one."""
    bits = [np.frombuffer(base64.b64decode(run[key]).ljust(len(labels), b"\0"), np.uint8) for run in runs]
    correct = np.unpackbits(np.stack(bits), 1)[:, : len(labels)].astype(float)
    return (
        correct * class_weights(torch.as_tensor(labels)).numpy()
        if plan.config.settings["balance"]
        else correct
    )
