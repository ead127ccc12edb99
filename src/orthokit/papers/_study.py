"""What every experiment works with: its scale, its data, and runs that are made only once."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import EllipsisType
from typing import Any, TypeVar

from torch import nn

from orthokit._core.distributed import World
from orthokit._core.errors import Diverged, InputError
from orthokit._core.isolation import seeded
from orthokit.config.options import Options
from orthokit.data import Source, Split, open_source
from orthokit.experiments import Candidate, Result, ResultCache, Settings, tune_and_repeat
from orthokit.inference import CHECKPOINT
from orthokit.training import Checkpointer, Plan, TrainResult, make_plan, read_checkpoint, run_experiment

Value = TypeVar("Value")
Measure = Callable[[TrainResult, Plan], Result]

SCALES = ("smoke", "quick", "medium", "paper")


@dataclass
class Study:
    """One experiment at one scale. ``departures`` gathers each way in which it differs from the paper."""

    scale: str
    places: Mapping[str, str]
    world: World
    folder: Path
    cache: ResultCache
    asked_seeds: int | None = None
    asked_epochs: int | None = None
    only: Sequence[str] = ()
    progress: bool = True
    departures: list[str] = field(default_factory=list)
    not_measured: list[str] = field(default_factory=list)
    choices: set[str] = field(default_factory=set)
    """What ``only`` could have named."""

    def pick(self, smoke: Value, quick: Value, paper: Value, *, medium: Value | EllipsisType = ...) -> Value:
        """Return the value for this scale. Unless it is given, ``medium`` has that of ``quick``."""
        return (smoke, quick, quick if medium is ... else medium, paper)[SCALES.index(self.scale)]

    def seeds(self, quick: int = 3, paper: int = 3, *, medium: int | EllipsisType = ...) -> range:
        """Return the seeds of each arm."""
        return range(self.asked_seeds or self.pick(1, quick, paper, medium=medium))

    def epochs(self, quick: int, paper: int, *, medium: int | EllipsisType = ...) -> int:
        """Return the epochs of each run."""
        epochs = self.asked_epochs or self.pick(1, quick, paper, medium=medium)
        self.depart(f"{epochs} of the paper's {paper} epochs.", epochs != paper)
        return epochs

    def chosen(self, names: Iterable[str], usual: Iterable[str] | None = None) -> list[str]:
        """Return those of the names that were asked for. If none was, the ``usual`` ones, or all."""
        names = list(names)
        self.choices.update(names)
        return [name for name in names if name in self.only] or list(names if usual is None else usual)

    def check_only(self) -> None:
        """Refuse a name in ``only`` that the experiment has not offered."""
        for name in sorted(set(self.only) - self.choices):
            offered = f"Choose from {', '.join(sorted(self.choices))}" if self.choices else "Leave it out"
            raise InputError(f"--only {name} matches nothing in this experiment. {offered}.")

    def depart(self, departure: str, applies: bool = True) -> None:
        """Note a difference from the paper."""
        if applies and departure not in self.departures:
            self.departures.append(departure)

    def source(self, name: str) -> Source:
        """Open a set, from the place that was given for it if there is one."""
        stand_in = self.scale == "smoke" and name not in self.places
        self.depart("scikit-learn's digits stand in for every set, so the figures mean nothing.", stand_in)
        return dataclasses.replace(
            open_source("digits" if stand_in else self.places.get(name, name)), name=name
        )

    def sources(self, names: Iterable[str]) -> Iterator[Source]:
        """Open the chosen sets. One that cannot be downloaded is noted as not measured."""
        names = list(names)
        for name in self.chosen(names, names[:1] if self.scale == "smoke" else names):
            try:
                source = self.source(name)
            except InputError:
                if name in self.places:
                    raise
                self.not_measured.append(
                    f"{name}: could not be downloaded. Give a copy as --data {name}=PATH."
                )
            else:
                yield source

    def plan(self, source: Source, images: int | None, tested: int | None = None, **options: Any) -> Plan:
        """Plan runs on about so many training and test images, or with None on all."""
        if self.scale == "smoke":
            images, tested = 120, 60
        whole = make_plan(source, Options(**options, penalty="none", progress=self.progress), self.world)
        plan = subsample(whole, images, tested)
        self.depart(f"About {images or 0:,} training images.", len(plan.data.train) < len(whole.data.train))
        self.depart(f"About {tested or 0:,} test images.", len(plan.data.test) < len(whole.data.test))
        self.depart("Training is in mixed bfloat16 precision.", plan.config.precision == "bfloat16")
        return plan.on_device()

    def run(
        self,
        plan: Plan,
        key: Any,
        model: Callable[[Plan], nn.Module] | None = None,
        measure: Measure | None = None,
    ) -> Result:
        """Train through the one loop. ``key`` stands for what the plan leaves out: the model and measure."""
        self.check_only()
        key = json.loads(json.dumps([key, plan.data.digest(), plan.config.settings, self.world.device.type]))

        def compute() -> Result:
            path = self.folder / CHECKPOINT if self.world.is_primary else None
            saved = self.world.broadcast(read_checkpoint(path) if path and path.exists() else {})
            checkpointer = Checkpointer(
                saved if saved.get("key") == key else {"key": key}, path, Options.save_every
            )
            try:
                with seeded(plan.config.seed, self.world.device):
                    made = model(plan) if model else None
                outcome = run_experiment(plan, made, checkpointer)
            except Diverged:
                checkpointer.discard()
                return {"history": []}
            metrics = outcome.metrics
            result = {
                "accuracy": 100 * metrics["test_accuracy"],
                "validation": 100 * (metrics["validation_accuracy"] or 0),
                "seconds": metrics["seconds"],
                "history": outcome.history,
            }
            result |= measure(outcome, plan) if measure else {}
            checkpointer.discard()
            return result

        return self.cache.get(key, compute)

    def run_arms(
        self,
        arms: Mapping[str, list[Candidate]],
        run: Callable[[str, Settings, int], Result],
        seeds: Iterable[int],
    ) -> dict[str, list[Result]]:
        """Return each arm's results. Those with several candidates are first tuned with seed 0."""
        self.check_only()
        tuned = tune_and_repeat(arms, lambda arm, settings, seed: run(arm, settings, seed or 0), seeds)
        return {arm.format(**settings): runs for arm, (settings, runs) in tuned.items()}

    def run_options(
        self,
        plan: Plan,
        arms: Mapping[str, list[Candidate]],
        key: Any,
        seeds: Iterable[int],
        measure: Measure | None = None,
    ) -> dict[str, list[Result]]:
        """As :meth:`run_arms`, for arms that are options of one plan."""
        return self.run_arms(
            arms,
            lambda _, one, seed: self.run(plan.with_options(seed=seed, **one), key, None, measure),
            seeds,
        )


def subsample(plan: Plan, images: int | None, tested: int | None) -> Plan:
    """Return the plan with about so many training images, and so many to validate and to test on."""

    def some(split: Split, count: int | None) -> Split:
        return split.share(count / max(1, len(split))) if count else split

    data = plan.data
    return plan.with_data(
        train=some(data.train, images), val=some(data.val, tested), test=some(data.test, tested)
    )
