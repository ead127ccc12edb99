"""Running a comparison's arms: each one's search, then its seeds."""

import base64
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthokit._core.errors import Diverged
from orthokit._core.progress import progress_bar
from orthokit.experiments._arms import BASELINE, SEARCH_RUNS, candidates
from orthokit.experiments._cache import ResultCache
from orthokit.experiments._statistics import Difference, paired_difference
from orthokit.experiments._tuning import Result, Settings, tune_and_repeat
from orthokit.inference import Scorer
from orthokit.training import Plan, calibrate_, evaluate, train_model


@dataclass(frozen=True)
class Arm:
    """One way of training. Accuracies are means over the seeds, as fractions."""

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


def run_arms(
    plan: Plan, arms: dict[str, Settings], seeds: int, cache: ResultCache, *, progress: bool
) -> tuple[list[Arm], Settings]:
    """Return each arm's result, and the options of the best run by validation."""
    with progress_bar("Comparing", len(arms) * (SEARCH_RUNS + seeds), show=progress) as advance:

        def trial(_: str, settings: Settings, seed: int | None) -> Result:
            test = seed is not None
            varied = plan.with_options(**settings | ({"seed": seed} if test else {}))
            result = cache.get([varied.config.settings, test], functools.partial(_trial, varied, test))
            advance()
            return result

        # The search's own seed is left out: the choice was made on its luck.
        numbers = range(plan.config.seed + 1, plan.config.seed + 1 + seeds)
        tuned = tune_and_repeat({name: candidates(plan, arm) for name, arm in arms.items()}, trial, numbers)
    runs = {name: one.runs for name, one in tuned.items()}
    right = {
        name: np.stack([_unpacked(run["right"], len(plan.data.test)) for run in runs[name]]) for name in arms
    }
    results = [
        Arm(
            name,
            tuned[name].settings,
            float(np.mean([run["validation"][0] for run in runs[name]])),
            float(right[name].mean()),
            None
            if name == BASELINE
            else paired_difference(100 * right[name], 100 * right[BASELINE], len(arms) - 1),
            float(np.mean([run["seconds"] for run in runs[name]])),
            sum(not run["right"] for run in runs[name]),
        )
        for name in arms
    ]
    leader = max(arms, key=lambda name: np.mean([run["validation"] for run in runs[name]], 0).tolist())
    seed, _ = max(zip(numbers, runs[leader], strict=True), key=lambda pair: pair[1]["validation"])
    return results, tuned[leader].settings | {"seed": seed}


def _trial(plan: Plan, test: bool) -> dict[str, Any]:
    try:
        model, progress = train_model(plan)
    except Diverged:
        return {"validation": [0.0, -math.inf], "seconds": 0.0, "right": ""}
    scorer = Scorer(model, plan.config.spec)
    check = calibrate_(scorer, plan.data.val, plan.world)
    result = {
        "validation": [check.accuracy, -check.loss.mean().item()],
        "seconds": progress.seconds,
    }
    if test:
        result["right"] = base64.b64encode(
            np.packbits(evaluate(scorer, plan.data.test, plan.world).correct).data
        ).decode()
    return result


def _unpacked(right: str, count: int) -> Any:
    return np.unpackbits(np.frombuffer(base64.b64decode(right).ljust(count, b"\0"), np.uint8))[:count].astype(
        float
    )
