"""The arms of a comparison, and the search that each of them gets."""

from orthokit.experiments._tuning import Candidate, Settings
from orthokit.training import Plan

BASELINE = "baseline"
SEARCH_RUNS = 5
SLOWEST = "Sup-Walsh"
SET_BY_ARMS = ("head", "penalty", "init")
_MOST_SUP_WALSH_CLASSES = 100  # Its time grows with the square of their number.


def arms_for(plan: Plan) -> dict[str, Settings]:
    """Return each arm's options. A pretrained body is never initialised again, so it has fewer arms."""
    plain = {"head": "linear", "penalty": "none", "init": "data" if plan.config.pretrained else "default"}
    arms = {BASELINE: plain, "code head": plain | {"head": "code"}, "penalty": plain | {"penalty": "conv"}}
    if not plan.config.pretrained:
        if len(plan.data.classes) <= _MOST_SUP_WALSH_CLASSES:
            arms[SLOWEST] = plain | {"init": "sup-walsh"}
        arms["data start"] = plain | {"init": "data"}
    return arms | {"combined": {"head": "code", "penalty": "conv", "init": "data"}}


def candidates(plan: Plan, arm: Settings) -> list[Candidate]:
    """Return five settings: the defaults, two other learning rates, another decay, and the arm's own."""
    defaults = plan.with_options(**arm).config.settings
    lr, decay = defaults["rate"], defaults["weight_decay"]
    start = arm | {"rate": _rounded(lr), "weight_decay": _rounded(decay)}
    # Label smoothing is the plain loss's answer to the code head's distance term.
    own = {"label_smoothing": 0.0 if defaults["label_smoothing"] else 0.1}
    if defaults["strength"] is not None:
        own = {"strength": _rounded(10 * defaults["strength"])}
    elif defaults["beta"] is not None:
        own = {"beta": 0.7}
    return [
        start,
        start | {"rate": _rounded(2 * lr)},
        lambda best: best | {"rate": _rounded((0.5 if best == start else 4) * lr)},
        lambda best: best | {"weight_decay": _rounded(3 * decay) or 0.05},
        lambda best: best | own,
    ]


def _rounded(value: float) -> float:
    """Three digits, so that the printed command is short and is exactly what ran."""
    return float(f"{value:.3g}")
