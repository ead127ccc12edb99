"""Tuning each arm on validation, and then repeating it over seeds."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

Settings = dict[str, Any]
Result = dict[str, Any]
"""Its ``validation`` is a score to maximise, or several, compared in order. A diverged run has none."""
Candidate = Settings | Callable[[Settings], Settings]
"""Settings, or a function that makes them from the best so far."""


class Tuned(NamedTuple):
    """An arm's chosen settings, and its result with each seed."""

    settings: Settings
    runs: list[Result]


def tune_and_repeat(
    arms: Mapping[str, list[Candidate]],
    run: Callable[[str, Settings, int | None], Result],
    seeds: Iterable[int],
) -> dict[str, Tuned]:
    """Call ``run(arm, settings, seed)``, with no seed while tuning. A lone candidate is not tuned."""
    results = {}
    for arm, candidates in arms.items():
        best: Settings = {}
        top = None
        for candidate in candidates:
            settings = candidate(best) if callable(candidate) else candidate
            result = run(arm, settings, None) if len(candidates) > 1 else {}
            score = np.atleast_1d(result.get("validation", -math.inf)).tolist()
            if top is None or score > top:
                best, top = settings, score
        results[arm] = Tuned(best, [])
    for seed in seeds:
        for arm, (settings, runs) in results.items():
            runs.append(run(arm, settings, seed))
    return results
