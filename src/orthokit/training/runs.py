"""From data to a saved run."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthokit.data import open_source
from orthokit.training._experiment import run_experiment
from orthokit.training._plan import Plan, make_plan
from orthokit.training._run_folder import claim, write_run
from orthokit.training.options import Options


@dataclass(frozen=True)
class Run:
    """A finished run. It serves as the path of its folder, as in ``load(run)``."""

    path: Path
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


def train(data: str | Path, **options: Any) -> Run:
    """Train a classifier, test it, and save it in a run folder.

    Args:
        data: ``digits`` or another named set, a folder of class folders, or an ``.npz`` file.
        options: The fields of :class:`Options`, which are also the command's flags.
    """
    chosen = Options.from_keywords(options)
    source = open_source(data)
    with claim(chosen.out, source.name, overwrite=chosen.overwrite) as folder:
        plan = make_plan(source, chosen)
        if source.skipped:
            names = ", ".join(map(str, source.skipped[:5])) + ", ..." * (len(source.skipped) > 5)
            print(
                f"Files skipped, as they are not images in a class folder: {len(source.skipped)} ({names})",
                file=sys.stderr,
            )
        if chosen.progress:
            print(_summary(plan), file=sys.stderr)
        outcome = run_experiment(plan)
        write_run(folder, plan, outcome)
    return Run(folder, outcome.metrics)


def _summary(plan: Plan) -> str:
    data, recipe, architecture = plan.data, plan.recipe, plan.blueprint.architecture
    _, height, width = architecture.input_shape
    return (
        f"{len(data.classes)} classes: {len(data.train):,} training, {len(data.val):,} validation and "
        f"{len(data.test):,} test images.\n"
        f"{'Pretrained ' * recipe.pretrained}{architecture.name} at {width}×{height}: "
        f"{recipe.epochs} epochs of {recipe.optimizer} on {plan.device} in {recipe.precision}."
    )
