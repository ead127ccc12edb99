"""From data to a saved run."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from orthokit._core.distributed import process_group
from orthokit._core.errors import Diverged, InputError
from orthokit.config.options import Options, given_options
from orthokit.config.user_code import Callback, UserCode, take_user_code
from orthokit.data import Data, Source, check_not_signals, open_source
from orthokit.inference import CHECKPOINT, REPORT
from orthokit.runs._folder import Run, claim, write_run
from orthokit.runs._report import Preface, write_report
from orthokit.runs._resume import State, check_same_data, continued, earlier_state
from orthokit.runs._summary import announce
from orthokit.training import Checkpointer, Plan, make_plan, run_experiment


def train(data: Data, *, callbacks: Sequence[Callback] = (), **options: Any) -> Run:
    """Train a classifier, test it, and save it in a run folder.

    Args:
        data: ``digits`` or another named set, a folder or an archive of images, a table of paths and labels,
            an ``.npz`` file, an ``(images, labels)`` pair, or a ``Dataset`` of such pairs.
        callbacks: Functions that each get every epoch's row of the history, as a dict.
        options: The fields of :class:`Options`, which are also the command's flags. ``config`` names a
            TOML file that holds more of them. ``model`` may be your own module, which is copied and never
            changed, and ``transform`` a function.
    """
    given, user = take_user_code(given_options(options, ["callbacks"]), callbacks)
    return train_source(open_source(data, **Options(**given).reading()), given, user)


def train_source(
    source: Source,
    given: dict[str, Any],
    user: UserCode,
    preface: Preface | None = None,
    *,
    legacy: bool = False,
) -> Run:
    """As :func:`train`, on opened data."""
    options = Options(**given)
    with process_group(options.device) as world, ExitStack() as stack:
        folder, state = Path(), None
        if world.is_primary:
            folder = stack.enter_context(claim(options.out, source.name))
            state = earlier_state(folder, options)
        folder, state = world.broadcast((folder, state))
        if state:
            options, legacy = continued(options, given, state["options"]), state["legacy"]
        else:
            check_not_signals(source)
        plan = make_plan(source, options, world, user, legacy=legacy)
        if len(set(world.all_gather(plan.data.digest()))) > 1:
            raise InputError("The processes see different data. Give every machine the same copy.")
        if state:
            check_same_data(folder, state, plan)
        else:
            plan.check_options()
            state = {"options": plan.config.settings, "digests": plan.data.digests(), "legacy": legacy}
            state["transform"] = user.transform_checksum()
        metrics = state.get("metrics") or _finish(folder, state, plan, options, preface)
    world.all_gather(None)  # The others may want to load what rank 0 wrote.
    return Run(folder, metrics)


def _finish(
    folder: Path, state: State, plan: Plan, options: Options, preface: Preface | None
) -> dict[str, Any]:
    if preface is None:  # A comparison has given the warnings already.
        announce(plan)
    world = plan.world
    checkpointer = Checkpointer(state, folder / CHECKPOINT if world.is_primary else None, options.save_every)
    checkpointer.begin()
    try:
        result = run_experiment(plan, checkpointer=checkpointer, to_ship=True)
        if world.is_primary:
            write_run(folder, plan, result, plan.data.seen())
        if world.is_primary and options.report:
            write_report(folder / REPORT, plan, result, preface)
    except Exception as error:
        # Continuing would only diverge again. And a run that never began should not hold its folder.
        if isinstance(error, Diverged) or not (checkpointer.started or isinstance(error, OSError)):
            checkpointer.discard()
        elif not isinstance(error, InputError):
            error.add_note(_advice(folder))
        raise
    except KeyboardInterrupt as error:
        error.add_note(_advice(folder))
        raise
    checkpointer.discard()
    return world.broadcast(result.metrics)


def _advice(folder: Path) -> str:
    return f"To continue, add --resume --out {shlex.quote(str(folder))}"
