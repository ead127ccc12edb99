"""From data to a saved run."""

import dataclasses
import json
import shlex
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthokit._core.distributed import World, process_group
from orthokit._core.errors import InputError
from orthokit.config.options import LOCAL, Options, flag
from orthokit.data import Data, Source, open_source
from orthokit.inference import CHECKPOINT, METRICS, MODEL, REPORT, read_model, seen_images
from orthokit.runs._folder import claim, learnt_from, refuse_if_used, write_run
from orthokit.runs._report import Preface, write_report
from orthokit.runs._summary import summary, warnings
from orthokit.training import Checkpointer, make_plan, read_checkpoint, run_experiment


@dataclass(frozen=True)
class Run:
    """A finished run. It serves as the path of its folder, as in ``load(run)``."""

    path: Path
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


def train(data: Data, **options: Any) -> Run:
    """Train a classifier, test it, and save it in a run folder.

    Args:
        data: ``digits`` or another named set, a folder of class folders, a table of paths and labels, an
            ``.npz`` file, an ``(images, labels)`` pair, or a ``Dataset`` of such pairs.
        options: The fields of :class:`Options`, which are also the command's flags. ``config`` names a
            TOML file that holds more of them.
    """
    chosen = Options.from_keywords(options)
    return train_source(open_source(data), chosen)


def train_source(source: Source, chosen: Options, preface: Preface | None = None) -> Run:
    """As :func:`train`, on opened data."""
    with process_group(chosen.device) as world, ExitStack() as stack:
        folder, state = Path(), None
        if world.is_primary:
            folder = stack.enter_context(claim(chosen.out, source.name))
            state = _earlier_state(folder, chosen)
        folder, state = world.broadcast((folder, state))
        run = _train_in(
            folder, state, source, _continued(chosen, state["options"]) if state else chosen, world, preface
        )
    world.all_gather(None)  # The others may want to load what the leader wrote.
    return run


def _train_in(
    folder: Path,
    state: dict[str, Any] | None,
    source: Source,
    options: Options,
    world: World,
    preface: Preface | None,
) -> Run:
    plan = make_plan(source, options, world)
    digest = plan.data.digest()
    if len(set(world.all_gather(digest))) > 1:
        raise InputError("The processes see different data. Give every machine the same copy.")
    if state and not (
        state["seen"].equal(learnt_from(plan.data)) if "seen" in state else state["data"] == digest
    ):
        raise InputError(
            f"The run in {folder} had other data. Give it the same, or start anew with another --out."
        )
    if state and "metrics" in state:
        return Run(folder, state["metrics"])
    for line in (summary(plan) if options.progress else []) + warnings(plan) if world.is_primary else ():
        print(line, file=sys.stderr)
    state = state or {"options": plan.config.settings, "data": digest}
    checkpointer = Checkpointer(state, folder / CHECKPOINT if world.is_primary else None, options.save_every)
    checkpointer.begin()
    try:
        outcome = run_experiment(plan, checkpointer=checkpointer)
        if world.is_primary:
            write_run(folder, plan, outcome)
    except InputError:
        if not checkpointer.started:
            checkpointer.discard()
        raise
    except (KeyboardInterrupt, OSError) as error:
        error.add_note(f"To continue, add --resume --out {shlex.quote(str(folder))}")
        raise
    checkpointer.discard()
    if options.report and world.is_primary:
        write_report(folder / REPORT, plan, outcome, preface)
    return Run(folder, world.broadcast(outcome.metrics))


def _earlier_state(folder: Path, options: Options) -> dict[str, Any] | None:
    """Return the state of the run to resume. That of a finished one has its metrics."""
    if options.resume and (folder / CHECKPOINT).exists():
        return read_checkpoint(folder / CHECKPOINT)
    if options.resume and (folder / METRICS).exists() and (seen := seen_images(folder / MODEL)) is not None:
        metrics = json.loads((folder / METRICS).read_text())
        return {"options": read_model(folder / MODEL)[2], "seen": seen, "metrics": metrics}
    if not options.overwrite:
        refuse_if_used(folder)
    return None


def _continued(options: Options, earlier: dict[str, Any]) -> Options:
    for name, value in options.changed().items():
        if name not in LOCAL and value != earlier.get(name):
            raise InputError(
                f"The run in {options.out} started with {flag(name)} {earlier.get(name)}, not {value}. "
                "Leave the option out, or start anew with another --out."
            )
    return dataclasses.replace(options, **earlier)
