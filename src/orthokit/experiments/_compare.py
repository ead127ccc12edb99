"""Whether each method helps on some data, against a baseline that is tuned just as much."""

import dataclasses
import json
import math
import shlex
import time
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from orthokit._core.distributed import World, process_group
from orthokit._core.errors import InputError
from orthokit._core.files import log, replace_files
from orthokit._core.tables import Table
from orthokit._core.torchrun import launched_ranks
from orthokit.config.options import LOCAL, PENALTY_SETTINGS, Options, flag, given_options
from orthokit.config.user_code import UserCode, take_user_code
from orthokit.data import Data, Source, check_not_signals, open_source
from orthokit.experiments._arms import SEARCH_RUNS, SET_BY_ARMS, arms_for
from orthokit.experiments._budget import fit_budget
from orthokit.experiments._cache import ResultCache
from orthokit.experiments._trials import Arm, run_arms, search_folds
from orthokit.experiments._tuning import Settings
from orthokit.heads import head_kind
from orthokit.inference import REPORT
from orthokit.report import Section, plot_differences
from orthokit.runs import Run, claim, summary, train_source, warnings
from orthokit.training import Plan, make_plan

_CACHE, _DRAFT, _RESULT, _BEST = "runs.jsonl", "runs.new.jsonl", "comparison.json", "best"
_MOST_SEEDS, _BARELY = 1000, 0.02


@dataclass(frozen=True, repr=False)
class Comparison:
    """A finished comparison. It prints as a table. ``best`` is the baseline's run, unless
    an arm beat that on validation beyond noise.
    """

    path: Path
    arms: list[Arm]
    best: Run
    command: str
    method: str
    verdict: str

    def __repr__(self) -> str:
        return (
            f"{_table(self.arms)}\n\n{self.verdict}\n{self.method}\n\n"
            f"The best model is in {self.best.path}. It is the baseline's, unless an arm beat that "
            "on validation beyond noise."
            f"\nThis trains it:\n  {self.command}"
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
    start = time.perf_counter()
    named = given_options(options, ["seeds", "minutes"])
    given, user = take_user_code(named)
    chosen = Options(**given)
    _check(chosen, seeds, minutes)
    source = open_source(data, **chosen.reading())
    with process_group(chosen.device) as world, claim(chosen.out, f"compare-{source.name}") as folder:
        cache, planned, plan = _open_cache(folder, chosen, source, world, user)
        if not plan.data.val:
            raise InputError(
                f"{source.name} has too few images to keep any for validation. Give a class at least 7."
            )
        log(*(summary(plan)[:-1] if chosen.progress else []), *warnings(plan))
        arms = arms_for(plan)
        budget = cache.peek(["budget", minutes]) or fit_budget(plan, chosen, arms, seeds, minutes, start)
        cache.get("identity", lambda: _identity(plan, chosen))
        budget = {"arms": arms, "search_runs": SEARCH_RUNS} | cache.get(["budget", minutes], lambda: budget)
        fitted, dropped = budget["options"], [name for name in arms if name not in budget["arms"]]
        arms = {name: arms[name] for name in budget["arms"]}
        if chosen.progress:
            log(f"{len(arms)} arms, in about {math.ceil(budget['minutes'])} min.")
        if "share" in fitted:
            plan = make_plan(source, dataclasses.replace(planned, **fitted), world, user, legacy=plan.legacy)
        plan = plan.with_options(epochs=fitted["epochs"])
        for name, size in budget.get("scored", {}).items():
            split = getattr(plan.data, name)
            plan = plan.with_data(**{name: split.share(size / len(split))})
        deadline = start + 60 * (minutes or math.inf) - budget.get("last_run", 0)
        try:
            results, best, seeds = run_arms(
                plan, arms, budget["search_runs"], seeds, cache, deadline=deadline, progress=chosen.progress
            )
        except KeyboardInterrupt as error:
            error.add_note(f"To continue, repeat the command with --out {shlex.quote(str(folder))}")
            raise
        best = {name: value for name, value in planned.changed().items() if name not in LOCAL} | fitted | best
        spelt = {name: named[name] for name in ("model", "transform") if getattr(user, name)}
        reading = {name: value for name, value in chosen.reading().items() if value is not None}
        command = _command(data, reading | best | spelt)
        method = _method(plan, budget["search_runs"], seeds, len(arms) - 1, dropped)
        verdict = _verdict(results, plan, is_tuned=budget["search_runs"] > 1)
        differences = {arm.name: arm.difference for arm in results if arm.difference}
        preface = [
            Section("", [method], [plot_differences(differences)], [_table(results)]),
            Section("The command that trains the best model", code=command),
        ]
        final = given | best | {"out": folder / _BEST, "overwrite": True, "resume": False, "progress": False}
        run = train_source(source, final, user, (verdict, preface), legacy=plan.legacy)
        record = {"arms": [_record(arm) for arm in results], "command": command, "method": method}
        replace_files({folder / _RESULT: (json.dumps(record, indent=2) + "\n").encode()})
        cache.path.replace(folder / _CACHE)
        (folder / REPORT).unlink(missing_ok=True)
        if chosen.report:
            (run.path / REPORT).replace(folder / REPORT)
    return Comparison(folder, results, run, command, method, verdict)


def _check(options: Options, seeds: int, minutes: float | None) -> None:
    if not (isinstance(seeds, int) and 2 <= seeds <= _MOST_SEEDS) or not (
        minutes is None or 0 < minutes < math.inf
    ):
        raise InputError(
            f"--seeds must be from 2 to {_MOST_SEEDS:,} and --minutes positive, not {seeds} and {minutes}."
        )
    for name in options.changed().keys() & {*SET_BY_ARMS, *head_kind("code").options, *PENALTY_SETTINGS}:
        raise InputError(f"compare sets {flag(name)} for each arm. Leave it out.")
    if options.certify is not None:
        raise InputError("compare's methods would void the proof of --certify. Use train.")
    if options.epochs == 0:
        raise InputError("compare needs --epochs of at least 1.")
    if launched_ranks()[1] > 1:
        raise InputError("compare runs in one process. Start it without torchrun.")


def _open_cache(
    folder: Path, options: Options, source: Source, world: World, user: UserCode
) -> tuple[ResultCache, Options, Plan]:
    """Return the saved runs, and the options and plan that go on from them.

    With ``overwrite``, runs go to a draft, which replaces the earlier comparison's only once it is whole.
    """
    path = folder / (_DRAFT if options.overwrite else _CACHE)
    if not (options.overwrite or path.exists()) and any(
        (folder / name).exists() for name in (_RESULT, _BEST, REPORT)
    ):
        raise InputError(f"{folder} already holds a run. Choose another --out, or pass --overwrite.")
    cache, planned = ResultCache(path, world), dataclasses.replace(options, progress=False)
    for key in cache.keys if cache.legacy else ():
        if isinstance(key[0], dict) and key[0]["pretrained"]:  # The default for photos has changed since.
            planned = dataclasses.replace(planned, model=key[0]["model"], stages=key[0]["stages"])
    if not cache.keys:
        check_not_signals(source)
    # Every arm trains, even where train would only fit a head.
    plan = make_plan(source, dataclasses.replace(planned, epochs=1), world, user, legacy=cache.legacy)
    plan = plan.with_options(epochs=options.epochs)
    if cache.peek("identity") not in (None, _identity(plan, options)):
        if not options.overwrite:
            raise InputError(
                f"{folder} compares other data or options. Choose another --out, or pass --overwrite."
            )
        path.unlink()
        cache = ResultCache(path, world)
    return cache, planned, plan


def _identity(plan: Plan, options: Options) -> list[Any]:
    return [
        plan.data.digest(),
        {name: value for name, value in options.changed().items() if name not in LOCAL},
    ]


def _table(arms: list[Arm]) -> Table:
    rows = [
        (
            arm.name,
            f"{arm.validation_accuracy:.2%}",
            f"{arm.test_accuracy:.2%}",
            str(arm.difference or ""),
            f"{arm.seconds:.1f}",
            (arm.difference.verdict if arm.difference else "")
            + (f" ({arm.diverged} diverged)" if arm.diverged else ""),
        )
        for arm in arms
    ]
    return Table(("Arm", "Validation", "Test", "Difference, points", "Seconds", "Verdict"), rows)


def _verdict(arms: list[Arm], plan: Plan, *, is_tuned: bool) -> str:
    baseline, sentences = "the tuned baseline" if is_tuned else "the untuned baseline", []
    for verdict in ("better", "worse"):
        if names := [arm.name for arm in arms if arm.difference and arm.difference.verdict == verdict]:
            sentences.append(f"{verdict.capitalize()} than {baseline}: {', '.join(names)}.")
    sentences = sentences or [f"No method can be told from {baseline}."]
    counts = plan.data.test.labels.unique(return_counts=True)[1]
    chance = 1 / len(counts) if plan.config.settings["balance"] else float(counts.max() / counts.sum())
    if arms[0].test_accuracy < chance + _BARELY:
        sentences.append("But the baseline learnt next to nothing, so this says little: give it more time.")
    return " ".join(sentences)


def _method(plan: Plan, search_runs: int, seeds: int, comparisons: int, dropped: list[str]) -> str:
    config, usual = plan.config, plan.with_options(epochs=None).config.epochs
    folds = len(search_folds(plan, search_runs))
    validation = (
        f"{folds}-fold cross-validation, which gives the Validation column" if folds else "validation"
    )
    search = f"Each arm chose among {search_runs} settings by {validation}."
    short = f" ({usual} are usual, and short runs favour a good start)" if config.epochs < usual else ""
    epochs = "1 epoch" if config.epochs == 1 else f"{config.epochs} epochs"
    sentences = [
        search if search_runs > 1 else "There was no time to tune the arms.",
        f"Each ran {seeds} seeds of {epochs}{short} on {len(plan.data.train):,} training images.",
        f"The {comparisons} intervals hold together 95% of the time, allowing for the seeds and for the "
        f"{len(plan.data.test):,} test images.",
        *(f"There was no time for {name}." for name in dropped),
    ]
    if config.pretrained:
        sentences.append("Every arm fine-tunes the network, which train does not do with few images.")
    if config.settings["balance"]:
        sentences.append("Accuracies are means over the classes.")
    return " ".join(sentences)


def _command(data: Data, options: Settings) -> str:
    objects = [name for name, value in options.items() if callable(value)]
    if objects or not isinstance(data, str | PathLike):
        keywords = (f"{name}={name if name in objects else repr(value)}" for name, value in options.items())
        return f"orthokit.train(data, {', '.join(keywords)})"
    words = ["orthokit", "train", str(data)]
    for name, value in options.items():
        words += (
            [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
        )
    return shlex.join(words)


def _record(arm: Arm) -> dict[str, Any]:
    difference = arm.difference and arm.difference._asdict() | {"verdict": arm.difference.verdict}
    return vars(arm) | {"difference": difference}
