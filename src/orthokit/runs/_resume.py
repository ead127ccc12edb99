"""What ``--resume`` finds in a folder, and whether it is the same run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from orthokit._core.errors import Damaged, InputError
from orthokit.config.options import LOCAL, Options, flag
from orthokit.inference import CHECKPOINT, METRICS, MODEL, Scorer, read_model, read_seen
from orthokit.models import NETWORKS
from orthokit.runs._folder import refuse_if_used
from orthokit.training import Plan, evaluate, read_checkpoint

State = dict[str, Any]
"""A checkpoint's contents. That of a finished run has its ``metrics``."""


def earlier_state(folder: Path, options: Options) -> State | None:
    """Return the state of the run to resume, or None if one may start here."""
    if options.resume and (folder / CHECKPOINT).exists():
        state = read_checkpoint(folder / CHECKPOINT)
        return {"legacy": "digests" not in state} | state
    if options.overwrite:
        return None
    if options.resume and (folder / METRICS).exists() and (seen := read_seen(folder / MODEL)):
        try:
            metrics = json.loads((folder / METRICS).read_bytes())
        except ValueError as error:
            raise Damaged(folder / METRICS, "Pass --overwrite, to train again.") from error
        record = seen[1] if "digests" in seen[1] else {"legacy": True, "seen": seen[0]["fingerprints"]}
        return record | {"options": read_model(folder / MODEL).options, "metrics": metrics}
    refuse_if_used(folder)
    return None


def continued(options: Options, given: dict[str, Any], earlier: dict[str, Any]) -> Options:
    """Return the earlier run's options, unless one that was given differs, even at its default."""
    for name, value in given.items():
        idle = name == "pretrained" and earlier["model"] in NETWORKS
        if name not in LOCAL and not idle and value not in (None, "auto", earlier.get(name)):
            raise InputError(
                f"The run in {options.out} started with {flag(name)} {earlier.get(name)}, not {value}. "
                "Leave the option out, or start anew with another --out."
            )
    return dataclasses.replace(options, **earlier)


def check_same_data(folder: Path, state: State, plan: Plan) -> None:
    """Raise, naming what has changed, unless the data and its transform are the earlier run's."""
    if state.get("transform") not in (None, plan.user.transform_checksum()):
        raise InputError(
            f"The run in {folder} had another transform. Give it the same, or use another --out."
        )
    if "digests" in state:
        changes = plan.data.changes(state["digests"])
    elif "metrics" in state:
        changes = _changes_since_legacy(folder, state, plan)
    else:
        changes = [] if state["data"] == plan.data.digest() else ["the images or their labels"]
    if changes:
        raise InputError(
            f"The run in {folder} had other data: {' and '.join(changes)} have changed. "
            "Give it the same, or start anew with another --out."
        )


def _changes_since_legacy(folder: Path, state: State, plan: Plan) -> list[str]:
    """A finished run of version 0.2 kept no labels, so its score is taken again."""
    data, metrics = plan.data, state["metrics"]
    if metrics["classes"] != data.classes:
        return ["the class names"]
    if not state["seen"].equal(torch.cat([data.train.fingerprints, data.val.fingerprints])):
        return ["the training images"]
    file = read_model(folder / MODEL)
    accuracy = evaluate(Scorer(file.build(), file.spec), data.test, plan.world).accuracy or 0
    same = metrics["images"]["test"] == len(data.test) and abs(accuracy - metrics["test_accuracy"]) < 1e-3
    return [] if same else ["the test images or their labels"]
