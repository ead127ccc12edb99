"""Running a comparison's arms: each one's search, then its seeds."""

import base64
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthokit._core.errors import Diverged
from orthokit._core.progress import progress_bar
from orthokit.training._arms import BASELINE, SEARCH_RUNS, Settings, search
from orthokit.training._experiment import train_model
from orthokit.training._ledger import Ledger
from orthokit.training._metrics import answer
from orthokit.training._plan import Plan
from orthokit.training._statistics import Difference, paired_difference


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
    plan: Plan, arms: dict[str, Settings], seeds: int, ledger: Ledger, *, progress: bool
) -> tuple[list[Arm], Settings]:
    """Return each arm's result, and the options of the best run by validation."""
    with progress_bar("Comparing", len(arms) * (SEARCH_RUNS + seeds), show=progress) as advance:

        def trial(settings: Settings, test: bool) -> dict[str, Any]:
            varied = plan.varied(**settings)
            result = ledger.get([varied.settings(), test], functools.partial(_trial, varied, test))
            advance()
            return result

        chosen = {
            name: search(plan, arm, lambda one: trial(one, False)["validation"]) for name, arm in arms.items()
        }
        # The search's own seed is left out: the choice was made on its luck.
        numbers = range(plan.options.seed + 1, plan.options.seed + 1 + seeds)
        runs = {name: [trial(one | {"seed": seed}, True) for seed in numbers] for name, one in chosen.items()}
    right = {
        name: np.stack([_unpacked(run["right"], len(plan.data.test)) for run in runs[name]]) for name in arms
    }
    results = [
        Arm(
            name,
            chosen[name],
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
    return results, chosen[leader] | {"seed": seed}


def _trial(plan: Plan, test: bool) -> dict[str, Any]:
    try:
        model, progress = train_model(plan)
    except Diverged:
        return {"validation": [0.0, -math.inf], "seconds": 0.0, "right": ""}
    scorer = plan.blueprint.scorer(model).calibrated(plan.data.val, plan.team)
    check = answer(scorer, plan.data.val, plan.team)
    result = {
        "validation": [check.right.double().mean().item(), -check.loss.mean().item()],
        "seconds": progress.seconds,
    }
    if test:
        result["right"] = base64.b64encode(
            np.packbits(answer(scorer, plan.data.test, plan.team).right).data
        ).decode()
    return result


def _unpacked(right: str, count: int) -> Any:
    return np.unpackbits(np.frombuffer(base64.b64decode(right).ljust(count, b"\0"), np.uint8))[:count].astype(
        float
    )
