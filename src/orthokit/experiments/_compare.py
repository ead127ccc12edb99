"""Whether each method helps on some data, against a baseline that is tuned just as much."""

import dataclasses
import json
import math
import shlex
import sys
import time
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from orthokit._core.distributed import process_group
from orthokit._core.errors import InputError
from orthokit._core.files import replace_files
from orthokit._core.tables import Table
from orthokit._core.torchrun import launched_ranks
from orthokit.config.options import LOCAL, PENALTY_SETTINGS, Options, flag
from orthokit.data import Data, open_source
from orthokit.experiments._arms import SEARCH_RUNS, SET_BY_ARMS, arms_for
from orthokit.experiments._budget import fit_budget
from orthokit.experiments._cache import ResultCache
from orthokit.experiments._trials import Arm, run_arms
from orthokit.experiments._tuning import Settings
from orthokit.heads import head_kind
from orthokit.inference import REPORT
from orthokit.report import Section, plot_differences
from orthokit.runs import Run, claim, summary, train_source, warnings
from orthokit.training import Plan, make_plan

_CACHE, _RESULT, _BEST = "runs.jsonl", "comparison.json", "best"


@dataclass(frozen=True, repr=False)
class Comparison:
    """A finished comparison. It prints as a table. ``best`` is the run that was best on validation."""

    path: Path
    arms: list[Arm]
    best: Run
    command: str
    method: str

    def __repr__(self) -> str:
        return (
            f"{_table(self.arms)}\n\n{_verdict(self.arms)}\n{self.method}\n\n"
            f"The best model on validation is in {self.best.path}. This trains it:\n  {self.command}"
        )


def compare(data: Data, *, seeds: int = 5, minutes: float | None = None, **options: Any) -> Comparison:
    """Train a baseline, each method and their combination, and say which differences are beyond noise.

    Each arm gets the same five-run search on validation, and then the same seeds and epochs. Given the
    ``out`` of an interrupted comparison, this continues it.

    Args:
        data: As for :func:`train`.
        seeds: Runs of each arm after its search.
        minutes: The budget. Runs are shortened to fit. By default it follows the data, from 2.5 to 30.
        options: Those of :func:`train`, for every arm, other than ``head``, ``penalty`` and ``init``.
    """
    start, chosen = time.perf_counter(), Options.from_keywords(options)
    _check(chosen, seeds, minutes)
    source = open_source(data)
    with process_group(chosen.device) as world, claim(chosen.out, f"compare-{source.name}") as folder:
        plan = make_plan(source, dataclasses.replace(chosen, progress=False), world)
        if not plan.data.val:
            raise InputError(
                f"{source.name} has too few images to keep any for validation. Give a class at least 7."
            )
        for line in (summary(plan)[:2] if chosen.progress else []) + warnings(plan):
            print(line, file=sys.stderr)
        cache, arms = _open_cache(folder, plan, chosen), arms_for(plan)
        budget = cache.get(
            ["budget", minutes], lambda: fit_budget(plan.on_device(), chosen, arms, seeds, minutes, start)
        )
        fitted = budget["options"]
        if chosen.progress:
            print(f"{len(arms)} arms, in about {math.ceil(budget['minutes'])} min.", file=sys.stderr)
        if "share" in fitted:
            plan = make_plan(source, dataclasses.replace(chosen, progress=False, **fitted), world)
        plan = plan.with_options(epochs=fitted["epochs"]).on_device()
        try:
            results, best = run_arms(plan, arms, seeds, cache, progress=chosen.progress)
        except KeyboardInterrupt as error:
            error.add_note(f"To continue, repeat the command with --out {shlex.quote(str(folder))}")
            raise
        best = {name: value for name, value in chosen.changed().items() if name not in LOCAL} | fitted | best
        command, method = _command(data, best), _method(plan, seeds, len(arms) - 1)
        differences = {arm.name: arm.difference for arm in results if arm.difference}
        preface = [
            Section("", [method], [plot_differences(differences)], [_table(results)]),
            Section("The command that trains the best model", code=command),
        ]
        final = dataclasses.replace(
            chosen, **best, out=folder / _BEST, overwrite=True, resume=False, progress=False
        )
        run = train_source(source, final, (_verdict(results), preface))
        if chosen.report:
            (run.path / REPORT).replace(folder / REPORT)
        record = {"arms": [_record(arm) for arm in results], "command": command, "method": method}
        replace_files({folder / _RESULT: (json.dumps(record, indent=2) + "\n").encode()})
    return Comparison(folder, results, run, command, method)


def _check(options: Options, seeds: int, minutes: float | None) -> None:
    if not (isinstance(seeds, int) and seeds >= 2) or not (minutes is None or 0 < minutes < math.inf):
        raise InputError(f"--seeds must be at least 2 and --minutes positive, not {seeds} and {minutes}.")
    for name in options.changed().keys() & {*SET_BY_ARMS, *head_kind("code").options, *PENALTY_SETTINGS}:
        raise InputError(f"compare sets {flag(name)} for each arm. Leave it out.")
    if options.epochs == 0:
        raise InputError("compare needs --epochs of at least 1.")
    if launched_ranks()[1] > 1:
        raise InputError("compare runs in one process. Start it without torchrun.")


def _open_cache(folder: Path, plan: Plan, options: Options) -> ResultCache:
    path = folder / _CACHE
    if options.overwrite:
        path.unlink(missing_ok=True)
    elif not path.exists() and any((folder / name).exists() for name in (_RESULT, _BEST, REPORT)):
        raise InputError(f"{folder} already holds a run. Choose another --out, or pass --overwrite.")
    cache = ResultCache(path, plan.world)
    identity = [plan.data.digest(), {k: v for k, v in options.changed().items() if k not in LOCAL}]
    if cache.get("identity", lambda: identity) != identity:
        raise InputError(
            f"{folder} compares other data or options. Choose another --out, or pass --overwrite."
        )
    return cache


def _table(arms: list[Arm]) -> Table:
    rows = [
        (
            arm.name,
            f"{arm.validation_accuracy:.2%}",
            f"{arm.test_accuracy:.2%}",
            str(arm.difference or ""),
            f"{arm.seconds:.1f}",
            (arm.difference.verdict if arm.difference else "")
            + f" ({arm.diverged} diverged)" * bool(arm.diverged),
        )
        for arm in arms
    ]
    return Table(("Arm", "Validation", "Test", "Difference, points", "Seconds", "Verdict"), rows)


def _verdict(arms: list[Arm]) -> str:
    sentences = []
    for verdict in ("better", "worse"):
        if names := [arm.name for arm in arms if arm.difference and arm.difference.verdict == verdict]:
            sentences.append(f"{verdict.capitalize()} than the tuned baseline: {', '.join(names)}.")
    return " ".join(sentences) or "No method can be told from the tuned baseline."


def _method(plan: Plan, seeds: int, comparisons: int) -> str:
    config, usual = plan.config, plan.with_options(epochs=None).config.epochs
    return (
        f"Each arm had {SEARCH_RUNS} runs to tune on validation, then {seeds} seeds of {config.epochs} epochs"
        + f" (train would take {usual}, and short runs favour a good start)" * (config.epochs < usual)
        + f" on {len(plan.data.train):,} images. The {comparisons} intervals hold together 95% of the time, "
        f"allowing for the seeds and for the {len(plan.data.test):,} test images."
    )


def _command(data: Data, options: Settings) -> str:
    if not isinstance(data, str | PathLike):
        return f"orthokit.train(data, {', '.join(f'{name}={value!r}' for name, value in options.items())})"
    words = ["orthokit", "train", str(data)]
    for name, value in options.items():
        words += (
            [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
        )
    return shlex.join(words)


def _record(arm: Arm) -> dict[str, Any]:
    difference = arm.difference and arm.difference._asdict() | {"verdict": arm.difference.verdict}
    return vars(arm) | {"difference": difference}
