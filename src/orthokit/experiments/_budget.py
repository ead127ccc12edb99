"""Fitting a comparison's runs into its minutes."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from orthokit._core.errors import InputError
from orthokit._core.isolation import seeded
from orthokit.config.options import Options
from orthokit.experiments._arms import BASELINE, SEARCH_RUNS, SLOWEST
from orthokit.experiments._trials import search_folds
from orthokit.experiments._tuning import Settings
from orthokit.inference import Scorer, place_
from orthokit.models import build
from orthokit.training import Plan, evaluate, train_model

_PILOT_STEPS, _PILOT_SHARE = 4, 0.05
_GLANCED, _LEAST_RUN_SECONDS = 8, 0.3
_USABLE = 0.85  # The rest is for estimates that fall short, and for the report.
_FEWEST_IN_A_CLASS, _FEWEST_SCORED = 5, {"val": 200, "test": 1000}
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

    A budget that even the least comparison would overrun is refused after timing a few images. Any
    other is met, by fewer epochs, then fewer images, then without the slowest arm, and then with no search.
    """
    count, fewest, reading = len(plan.data.train), options.epochs or 1, time.perf_counter() - start
    least = min(1, _FEWEST_IN_A_CLASS * len(plan.data.classes) / count)
    folds, fast = max(1, len(search_folds(plan, SEARCH_RUNS))), [name for name in arms if name != SLOWEST]
    plan = plan.on_device()
    costs = dict.fromkeys(fast, glance := _glance(plan))

    def seconds(names: list[str], search_runs: int, seeds: int, epochs: int, share: float) -> float:
        # The best model is trained once more, to be saved. A start is fitted to a sample of the images.
        tested = seeds + 1 / len(names)
        runs = tested + (folds * search_runs if search_runs > 1 else 0)
        fitted = min(share * count, 5000 if plan.config.pretrained else 2000)
        sizes = _scored(plan, share)
        scored = runs * (fitted + (epochs + 1) * sizes["val"]) + seeds * sizes["test"]
        scored += (len(plan.data.test) + (epochs + 1) * len(plan.data.val)) / len(names)
        own = [costs[name] for name in names]
        work = sum(runs * (c.fixed + epochs * share * count * c.image) + scored * c.scoring for c in own)
        # The data is read again for the last run, and for a share of it.
        return time.perf_counter() - start + (2 if share < 1 else 1) * reading + work

    needed = seconds(fast, 1, 2, fewest, least) / 60
    if minutes is not None and minutes < needed:
        # The next look at the machine may find it busier.
        raise InputError(
            f"This comparison needs at least {math.ceil(10 * needed) / 10:g} minutes here. "
            f"Raise --minutes to {math.ceil(2 * needed)}, or use a smaller --size or --model."
        )
    timed = list(arms) if minutes is None or 60 * minutes >= _SLOWEST_FROM else fast
    affordable = _PILOT_SHARE * 60 * (minutes or _LEAST_MINUTES) / len(timed) / glance.image
    costs |= {name: _pilot(plan, arms[name], affordable) for name in timed}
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
        "scored": _scored(plan, share),
        "last_run": reading + costs[BASELINE].scoring * (len(plan.data.val) + len(plan.data.test)),
        "arms": names,
        "search_runs": search_runs,
        "minutes": min(total, allowed) / 60,
    }


def _scored(plan: Plan, share: float) -> dict[str, int]:
    """Return how many held-out images go with a share of the training ones, lest scoring take the time."""
    sizes = {name: len(getattr(plan.data, name)) for name in _FEWEST_SCORED}
    return {name: min(size, max(_FEWEST_SCORED[name], round(share * size))) for name, size in sizes.items()}


def _lengths(wanted: int, fewest: int, least: float) -> Iterator[tuple[int, float]]:
    yield from ((epochs, 1) for epochs in range(wanted, fewest - 1, -1))
    yield from ((fewest, share) for step in range(1, 99) if (share := 0.8**step) >= least)


def _glance(plan: Plan) -> _Costs:
    """Estimate the costs from one gradient on a few images, which also lets libraries set themselves up."""
    spec, device, times = plan.config.spec, plan.world.device, []
    with seeded(0, device), torch.enable_grad():
        start = time.perf_counter()
        place_(model := build(spec.architecture, factory=plan.user.model), spec, device)
        fixed, pixels = time.perf_counter() - start, plan.data.train.pixels(slice(_GLANCED)).to(device)
        for _ in range(2):
            start = time.perf_counter()
            with torch.autocast(device.type, torch.bfloat16, plan.config.precision == "bfloat16"):
                (total := Scorer(model, spec)(pixels).sum()).backward()
            total.item()
            times.append((time.perf_counter() - start) / len(pixels))
    return _Costs(max(fixed, _LEAST_RUN_SECONDS), min(times), min(times) / 3)


def _pilot(plan: Plan, arm: Settings, affordable: float) -> _Costs:
    """Time two short epochs of an arm, on about so many images in all. The second has no start-up costs."""
    data, size = plan.data, plan.config.batch_size
    train = data.train.share(min(_PILOT_STEPS * size, affordable / 3) / len(data.train))
    pilot = plan.with_data(train=train, val=data.val.take(slice(0))).with_options(
        epochs=2, batch_size=size, **arm
    )
    before = time.perf_counter()
    model, state = train_model(pilot)
    took, first, second = time.perf_counter() - before, *(row["seconds"] or 0 for row in state.history)
    before, some = time.perf_counter(), data.val.take(slice(min(2 * size, len(train))))
    evaluate(Scorer(model, plan.config.spec), some, plan.world)
    scoring = (time.perf_counter() - before) / len(some)
    return _Costs(
        max(0.0, took - 2 * (second - first) - len(train) * scoring), (second - first) / len(train), scoring
    )
