"""An experiment's results as a table and figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orthokit import report
from orthokit._core.tables import Table
from orthokit.experiments import Difference, Result, paired_difference

Arms = Mapping[str, Sequence[Result]]
"""Each arm's results, one for each seed. The first arm is the baseline."""


@dataclass
class Findings:
    """``columns`` maps titles to keys of the results. The first is the one that the paper's figure is for."""

    columns: Mapping[str, str]
    rows: list[list[str]] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    verdicts: list[str] = field(default_factory=list)
    seeds: set[int] = field(default_factory=set)
    """How many seeds the rows have."""

    def add(self, setting: str, arms: Arms, paper: Mapping[str, Any]) -> None:
        """Add a row for each arm."""
        main, *others = self.columns.values()
        baseline = values(next(iter(arms.values())), main)
        for number, (arm, runs) in enumerate(arms.items()):
            own = values(runs, main)
            self.seeds.add(len(runs))
            spread = f" ({_short(own.std(ddof=1))})" if len(own) > 1 and np.isfinite(own).all() else ""
            gap = (
                str(paired_difference(own, baseline)) if number and np.isfinite(own + baseline).all() else ""
            )
            cells = [_short(values(runs, key).mean()) for key in others]
            self.rows.append(
                [setting, arm, str(paper.get(arm, "")), _short(own.mean()) + spread, gap, *cells]
            )

    def judge(self, setting: str, arms: Arms, arm: str, effect: float) -> None:
        """Give the verdict on the paper's claim that ``arm`` leads the first arm by ``effect``.

        The last arm is the tuned control.
        """
        key, (first, *_, last) = next(iter(self.columns.values())), arms
        lead, over_control = (
            paired_difference(values(arms[arm], key), values(arms[other], key)) for other in (first, last)
        )
        self.verdicts.append(
            f"{setting}: {verdict(lead, over_control, effect)}. {arm} is {lead} against {first}, "
            f"where the paper has {effect:+.2f}, and {over_control} against {last}."
        )

    def plot_differences(self, arms: Arms) -> Any:
        """Draw each arm's difference from the first, in the first column."""
        (title, key), (_, *others) = next(iter(self.columns.items())), arms
        baseline = values(next(iter(arms.values())), key)
        return report.plot_differences(
            {arm: paired_difference(values(arms[arm], key), baseline) for arm in others}, title
        )

    def table(self) -> Table:
        """Return the rows under their titles."""
        main, *others = self.columns
        return Table(("Setting", "Arm", "Paper", f"{main} (sd)", "Against the first arm", *others), self.rows)


def verdict(lead: Difference, over_control: Difference, effect: float) -> str:
    """Judge a claimed gain of ``effect`` from the intervals against the baseline and the tuned control."""
    if lead.verdict == "better":
        return "holds" if over_control.verdict == "better" else "holds only against the untuned baseline"
    return "does not hold" if lead.mean + lead.reach < max(0, effect) else "cannot tell"


def values(runs: Sequence[Result], key: str) -> Any:
    """Return a figure for each run. It is NaN for one that diverged."""
    return np.array([run.get(key, math.nan) for run in runs], float)


def plot_histories(arms: Arms, watched: str) -> Any:
    """Draw each arm's first seed: its loss, and its accuracy on the split that the loop ``watched``."""

    def curves(column: str, scale: float) -> dict[str, tuple[list[float], list[float]]]:
        histories = {arm: runs[0]["history"] for arm, runs in arms.items()}
        return {
            arm: ([row["epoch"] for row in rows], [scale * row[column] for row in rows])
            for arm, rows in histories.items()
        }

    panels = {"Training loss": curves("loss", 1), f"{watched} accuracy": curves("validation_accuracy", 100)}
    return report.plot_lines(panels, "Epoch")


def _short(value: float) -> str:
    if math.isnan(value):
        return "diverged"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}" if abs(value) >= 1 else f"{value:.3f}"
