"""Fitting a comparison's runs into its minutes."""

import math
import time
from typing import Any, NamedTuple

from orthokit._core.errors import InputError
from orthokit.config.options import Options
from orthokit.data import batch_count
from orthokit.experiments._arms import SEARCH_RUNS
from orthokit.experiments._tuning import Settings
from orthokit.inference import Scorer
from orthokit.training import Plan, evaluate, train_model

_PILOT_STEPS = 6
_USABLE = 0.85  # The rest is for estimates that fall short, and for the report.
_FEWEST_IN_A_CLASS = 5
_LEAST_MINUTES, _MOST_MINUTES = 2.5, 30.0


class _Costs(NamedTuple):
    """Seconds for all the runs of all the arms."""

    fixed: float
    epoch: float
    scoring: float
    """Of one image."""


def fit_budget(
    plan: Plan, options: Options, arms: dict[str, Settings], seeds: int, minutes: float | None, start: float
) -> dict[str, Any]:
    """Return the ``options`` that fit, epochs and perhaps a share of the images, and their ``minutes``."""
    costs, count = _pilot(plan, arms, seeds), len(plan.data.train)
    fixed = costs.fixed + time.perf_counter() - start

    def seconds(epochs: int, share: float = 1) -> float:
        # The head is fitted to a sample of the images.
        fitted = min(share * count, 5000 if plan.config.pretrained else 2000)
        return fixed + epochs * share * costs.epoch + fitted * costs.scoring

    fewest = options.epochs or 1
    usual = max(_LEAST_MINUTES, count / 1000, seconds(fewest) / _USABLE / 60 + 0.01)
    allowed = _USABLE * 60 * (minutes or min(_MOST_MINUTES, usual))
    wanted = options.epochs or plan.with_options(penalty="conv").config.epochs
    least = min(1, _FEWEST_IN_A_CLASS * len(plan.data.classes) / count)
    shares = (share for step in range(1, 99) if (share := 0.8**step) >= least)
    for epochs, share in (
        *((epochs, 1) for epochs in range(wanted, fewest - 1, -1)),
        *((fewest, s) for s in shares),
    ):
        if seconds(epochs, share) <= allowed:
            fewer = {"share": float(f"{share * options.share:.2g}")} if share < 1 else {}
            return {"options": {"epochs": epochs} | fewer, "minutes": seconds(epochs, share) / 60}
    needed = math.ceil(seconds(fewest, min(1, least / 0.8)) / _USABLE / 60)
    raise InputError(
        f"This comparison needs at least {needed} minutes here. Raise --minutes, or lower --seeds."
    )


def _pilot(plan: Plan, arms: dict[str, Settings], seeds: int) -> _Costs:
    """Time two short epochs of each arm. The second has none of the costs of starting."""
    data, size = plan.data, plan.config.batch_size
    pilot = plan.with_data(
        train=data.train.share(_PILOT_STEPS * size / len(data.train)), val=data.val.take(slice(0))
    )
    train_model(pilot.with_options(epochs=1, **next(iter(arms.values()))))  # Libraries set themselves up.
    fixed = epoch = 0.0
    for arm in arms.values():
        before = time.perf_counter()
        model, progress = train_model(pilot.with_options(epochs=2, batch_size=size, **arm))
        took, first, second = time.perf_counter() - before, *(row["seconds"] or 0 for row in progress.history)
        step = (second - first) / batch_count(len(pilot.data.train), size)
        fixed, epoch = fixed + took - 2 * (second - first), epoch + step * batch_count(len(data.train), size)
    before, some = time.perf_counter(), data.val.take(slice(2 * size))
    evaluate(Scorer(model, plan.config.spec), some, plan.world)
    scoring = len(arms) * (time.perf_counter() - before) / len(some)
    tested = seeds + 1 / len(arms)  # The best model is trained once more, to be saved.
    runs = SEARCH_RUNS + tested
    return _Costs(
        runs * (fixed + 2 * scoring * len(data.val)) + tested * scoring * len(data.test),
        runs * (epoch + scoring * len(data.val)),
        runs * scoring,
    )
