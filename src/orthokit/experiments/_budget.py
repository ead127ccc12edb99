"""Fitting a comparison's runs into its minutes."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from orthokit._core.errors import InputError
from orthokit.config.options import Options
from orthokit.data import batch_count
from orthokit.experiments._arms import BASELINE, SEARCH_RUNS, SLOWEST
from orthokit.experiments._trials import search_folds
from orthokit.experiments._tuning import Settings
from orthokit.inference import Scorer
from orthokit.training import Plan, evaluate, train_model

_PILOT_STEPS = 4
_USABLE = 0.85  # The rest is for estimates that fall short, and for the report.
_FEWEST_IN_A_CLASS = 5
_LEAST_MINUTES, _MOST_MINUTES = 2.5, 30.0
_SLOWEST_FROM = 60  # Seconds left. With fewer, even timing that arm would cost too much.


class _Costs(NamedTuple):
    """Seconds for one run of an arm."""

    fixed: float
    image: float
    """Of training on one image."""
    scoring: float
    """Of one image."""


def fit_budget(
    plan: Plan, options: Options, arms: dict[str, Settings], seeds: int, minutes: float | None, start: float
) -> dict[str, Any]:
    """Return what fits: ``options`` for every arm, the ``arms``, their ``search_runs``, and the ``minutes``.

    A budget that even the least comparison would overrun is refused after a few steps of the baseline. Any
    other is met, by fewer epochs, then fewer images, then without the slowest arm, and then with no search.
    """
    count, fewest = len(plan.data.train), options.epochs or 1
    least = min(1, _FEWEST_IN_A_CLASS * len(plan.data.classes) / count)
    folds, fast = max(1, len(search_folds(plan))), [name for name in arms if name != SLOWEST]
    plan = plan.on_device()
    costs = dict.fromkeys(fast, _pilot(plan, arms[BASELINE], warm_up=True))

    def seconds(names: list[str], search_runs: int, seeds: int, epochs: int, share: float) -> float:
        # The best model is trained once more, to be saved. A start is fitted to a sample of the images.
        tested = seeds + 1 / len(names)
        runs = tested + (folds * search_runs if folds > 1 or search_runs > 1 else 0)
        fitted = min(share * count, 5000 if plan.config.pretrained else 2000)
        scored = runs * (fitted + (epochs + 2) * len(plan.data.val)) + tested * len(plan.data.test)
        own = [costs[name] for name in names]
        work = sum(runs * (c.fixed + epochs * share * count * c.image) + scored * c.scoring for c in own)
        return time.perf_counter() - start + work

    needed = seconds(fast, 1, 2, fewest, least) / _USABLE / 60
    if minutes is not None and minutes < needed:
        raise InputError(
            f"This comparison needs at least {math.ceil(10 * needed) / 10:g} minutes here. Raise --minutes."
        )
    timed = list(arms) if minutes is None or 60 * minutes >= _SLOWEST_FROM else fast
    costs |= {name: _pilot(plan, arms[name]) for name in timed if name != BASELINE}
    usual = max(
        _LEAST_MINUTES, count / 1000, seconds(timed, SEARCH_RUNS, seeds, fewest, 1) / _USABLE / 60 + 0.01
    )
    allowed = _USABLE * 60 * (minutes or min(_MOST_MINUTES, usual))
    wanted = options.epochs or plan.with_options(penalty="conv").config.epochs
    efforts = (timed, SEARCH_RUNS), (fast, SEARCH_RUNS), (fast, 1)
    for names, search_runs, epochs, share in (
        (*effort, *length) for effort in efforts for length in _lengths(wanted, fewest, least)
    ):
        if (total := seconds(names, search_runs, seeds, epochs, share)) <= allowed:
            break
    fewer = {"share": float(f"{share * options.share:.2g}")} if share < 1 else {}
    return {
        "options": {"epochs": epochs} | fewer,
        "arms": names,
        "search_runs": search_runs,
        "minutes": min(total, allowed) / 60,
    }


def _lengths(wanted: int, fewest: int, least: float) -> Iterator[tuple[int, float]]:
    yield from ((epochs, 1) for epochs in range(wanted, fewest - 1, -1))
    yield from ((fewest, share) for step in range(1, 99) if (share := 0.8**step) >= least)


def _pilot(plan: Plan, arm: Settings, *, warm_up: bool = False) -> _Costs:
    """Time two short epochs of an arm. The second has none of the costs of starting."""
    data, size = plan.data, plan.config.batch_size
    pilot = plan.with_data(
        train=data.train.share(_PILOT_STEPS * size / len(data.train)), val=data.val.take(slice(0))
    )
    pilot = pilot.with_options(epochs=2, batch_size=size, **arm)
    if warm_up:  # Libraries set themselves up.
        train_model(pilot.with_data(train=data.train.share(size / len(data.train))).with_options(epochs=1))
    before = time.perf_counter()
    model, state = train_model(pilot)
    took, first, second = time.perf_counter() - before, *(row["seconds"] or 0 for row in state.history)
    before, some = time.perf_counter(), data.val.take(slice(2 * size))
    evaluate(Scorer(model, plan.config.spec), some, plan.world)
    scoring, step = (
        (time.perf_counter() - before) / len(some),
        (second - first) / batch_count(len(pilot.data.train), size),
    )
    fixed = max(0.0, took - 2 * (second - first) - len(pilot.data.train) * scoring)
    return _Costs(fixed, step * batch_count(len(data.train), size) / len(data.train), scoring)
