"""The folder that holds a run's files."""

import csv
import io
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit._core.files import replace_files
from orthokit.data import Dataset
from orthokit.training._experiment import Outcome
from orthokit.training._model_file import model_bytes
from orthokit.training._plan import Plan

MODEL, METRICS, HISTORY, SEEN = "model.safetensors", "metrics.json", "history.csv", "seen.safetensors"
REPORT, STATE = "report.html", "resume.pt"
_LOCK = ".lock"


@contextmanager
def claim(out: Path | None, name: str) -> Iterator[Path]:
    """Yield a folder for this process alone. If nothing gets written, a folder made for it is removed."""
    folder = _new_folder(name) if out is None else Path(out).expanduser()
    made = out is None or not folder.exists()
    if folder.is_file():
        raise InputError(f"--out {folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Choose another --out.") from None
    try:
        with lock:
            yield folder
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink(missing_ok=True)
            if made:
                folder.rmdir()  # Succeeds only if it is empty.


def refuse_if_used(folder: Path) -> None:
    """Raise if training here would replace anything."""
    if (folder / STATE).exists():
        raise InputError(f"{folder} holds an unfinished run. Pass --resume, --overwrite or another --out.")
    if any((folder / file).exists() for file in (MODEL, METRICS, HISTORY, SEEN, REPORT)):
        raise InputError(f"{folder} already holds a run. Choose another --out, or pass --overwrite.")


def write_run(folder: Path, plan: Plan, outcome: Outcome) -> None:
    """Write every file in full before any replaces an older one."""
    contents = {
        MODEL: model_bytes(outcome.model, outcome.blueprint, plan.settings()),
        HISTORY: _table(outcome.history),
        SEEN: save({"fingerprints": learnt_from(plan.data)}),
        METRICS: (json.dumps(outcome.metrics, indent=2) + "\n").encode(),
    }
    replace_files({folder / name: content for name, content in contents.items()})
    (folder / REPORT).unlink(missing_ok=True)  # It would describe the model that was replaced.


def model_path(run: str | os.PathLike[str]) -> Path:
    """Return the model file of a run folder, or the file itself."""
    path = Path(run).expanduser()
    path = path / MODEL if path.is_dir() else path
    if not path.is_file() and path.with_name(STATE).exists():
        raise InputError(f"The run in {path.parent} is unfinished. Finish it with orthokit train --resume.")
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give the folder that orthokit train wrote, or its {MODEL}.")
    return path


def learnt_from(data: Dataset) -> Tensor:
    """Return the fingerprints of the training and validation images."""
    return torch.cat([data.train.fingerprints, data.val.fingerprints])


def seen_images(model_file: Path) -> Tensor | None:
    """Return the fingerprints of the images that a model learnt from, if it is still in its run folder."""
    path = model_file.with_name(SEEN)
    try:
        return load_file(path)["fingerprints"] if model_file.name == MODEL and path.exists() else None
    except (SafetensorError, KeyError) as error:
        raise InputError(f"{path} is damaged. Copy it again, or remove it.") from error


def _table(rows: Sequence[dict[str, float | None]]) -> bytes:
    writer = csv.DictWriter(table := io.StringIO(), list(rows[0]) if rows else ["epoch"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return table.getvalue().encode()


def _new_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
