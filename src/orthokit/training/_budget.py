"""Fitting a comparison's runs into its minutes."""

import math
import time
from typing import Any

from orthokit.data import batch_count
from orthokit.errors import InputError
from orthokit.training._arms import SEARCH_RUNS, Settings
from orthokit.training._experiment import train_model
from orthokit.training._metrics import answer
from orthokit.training._plan import Plan

_PILOT_STEPS = 8
_USABLE = 0.85  # The rest is for estimates that fall short, and for the report.
_FEWEST_IN_A_CLASS = 5


def default_minutes(images: int) -> float:
    """Return a budget that suits the data's size."""
    return min(30.0, max(2.5, images / 1000))


def fit_budget(plan: Plan, arms: dict[str, Settings], seeds: int, seconds: float) -> dict[str, Any]:
    """Time a short run of each arm. Return the epochs, and perhaps the share of the images, that fit."""
    start, data, size = time.perf_counter(), plan.data, plan.recipe.batch_size
    pilot = plan.with_data(
        train=data.train.share(_PILOT_STEPS * size / len(data.train)), val=data.val.take(slice(0))
    )
    train_model(pilot.varied(epochs=1, **next(iter(arms.values()))))  # Libraries set themselves up.
    fixed = epoch = 0.0
    for arm in arms.values():
        before = time.perf_counter()
        model, progress = train_model(pilot.varied(epochs=2, batch_size=size, **arm))
        took, first, second = time.perf_counter() - before, *(row["seconds"] or 0 for row in progress.history)
        step = (second - first) / batch_count(len(pilot.data.train), size)
        fixed, epoch = fixed + took - 2 * (second - first), epoch + step * batch_count(len(data.train), size)
    before, some = time.perf_counter(), data.val.take(slice(2 * size))
    answer(plan.blueprint.scorer(model), some, plan.team)
    scoring = len(arms) * (time.perf_counter() - before) / len(some)
    runs = SEARCH_RUNS + seeds + 1 / len(arms)  # The best model is trained once more, to be saved.
    fixed = runs * (fixed + 2 * scoring * len(data.val)) + (seeds + 1 / len(arms)) * scoring * len(data.test)
    spent = time.perf_counter() - start
    affordable = (_USABLE * seconds - spent - fixed) / (runs * epoch)
    wanted = plan.options.epochs or max(1, plan.varied(penalty="conv").recipe.epochs)
    epochs = plan.options.epochs or max(1, min(wanted, math.floor(affordable)))
    if affordable >= epochs:
        return {"epochs": epochs}
    least = min(1, _FEWEST_IN_A_CLASS * len(data.classes) / len(data.train))
    if (share := affordable / epochs) < least:
        needed = (spent + fixed + least * epochs * runs * epoch) / _USABLE / 60
        raise InputError(
            f"This comparison needs at least {math.ceil(needed)} minutes here. "
            "Raise --minutes, or lower --seeds."
        )
    return {"epochs": epochs, "share": float(f"{share * plan.options.share:.2g}")}
