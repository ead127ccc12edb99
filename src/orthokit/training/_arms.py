"""The arms of a comparison, and the search that each of them gets."""

from collections.abc import Callable
from typing import Any

from orthokit.training._plan import Plan

Settings = dict[str, Any]
Score = Callable[[Settings], list[float]]
"""How good some settings are on validation. Scores are compared in order, so later entries break ties."""

BASELINE = "baseline"
SEARCH_RUNS = 5
SET_BY_ARMS = ("head", "penalty", "init")
_MOST_SUP_WALSH_CLASSES = 100  # Its time grows with the square of their number.


def arms_for(plan: Plan) -> dict[str, Settings]:
    """Return each arm's options. A pretrained body is never initialised again, so it has fewer arms."""
    plain = {"head": "linear", "penalty": "none", "init": "data" if plan.recipe.pretrained else "default"}
    arms = {BASELINE: plain, "code head": plain | {"head": "code"}, "penalty": plain | {"penalty": "conv"}}
    if not plan.recipe.pretrained:
        if len(plan.data.classes) <= _MOST_SUP_WALSH_CLASSES:
            arms["Sup-Walsh"] = plain | {"init": "sup-walsh"}
        arms["data start"] = plain | {"init": "data"}
    return arms | {"combined": {"head": "code", "penalty": "conv", "init": "data"}}


def search(plan: Plan, arm: Settings, score: Score) -> Settings:
    """Return the best of five settings: the defaults, two other rates, another decay, another strength."""
    recipe = plan.varied(**arm).recipe
    start = arm | {"rate": _rounded(recipe.rate), "weight_decay": _rounded(recipe.weight_decay)}
    tried: list[tuple[list[float], Settings]] = []

    def attempt(changes: Settings) -> Settings:
        candidate = best() | changes if tried else changes
        tried.append((score(candidate), candidate))
        return best()

    def best() -> Settings:
        return max(tried, key=lambda entry: entry[0])[1]

    attempt(start)
    rose = attempt({"rate": _rounded(2 * recipe.rate)}) is not tried[0][1]
    attempt({"rate": _rounded((4 if rose else 0.5) * recipe.rate)})
    attempt({"weight_decay": _rounded(3 * recipe.weight_decay) or 0.05})
    if recipe.strength is not None:
        return attempt({"strength": _rounded(10 * recipe.strength)})
    if recipe.beta is not None:
        return attempt({"beta": 0.7})
    # Label smoothing is the plain loss's answer to the code head's distance term.
    return attempt({"label_smoothing": 0.0 if recipe.label_smoothing else 0.1})


def _rounded(value: float) -> float:
    """Three digits, so that the printed command is short and is exactly what ran."""
    return float(f"{value:.3g}")
