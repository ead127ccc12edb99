"""The folder that holds a run's files."""

import csv
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors.torch import save
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit._core.files import replace_files
from orthokit.data import Dataset
from orthokit.inference import CHECKPOINT, HISTORY, METRICS, MODEL, REPORT, SEEN, model_bytes
from orthokit.training import Plan, TrainResult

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
    if (folder / CHECKPOINT).exists():
        raise InputError(f"{folder} holds an unfinished run. Pass --resume, --overwrite or another --out.")
    if any((folder / file).exists() for file in (MODEL, METRICS, HISTORY, SEEN, REPORT)):
        raise InputError(f"{folder} already holds a run. Choose another --out, or pass --overwrite.")


def write_run(folder: Path, plan: Plan, outcome: TrainResult) -> None:
    """Write every file in full before any replaces an older one."""
    contents = {
        MODEL: model_bytes(outcome.model, outcome.spec, dict(plan.config.settings)),
        HISTORY: _table(outcome.history),
        SEEN: save({"fingerprints": learnt_from(plan.data)}),
        METRICS: (json.dumps(outcome.metrics, indent=2) + "\n").encode(),
    }
    replace_files({folder / name: content for name, content in contents.items()})
    (folder / REPORT).unlink(missing_ok=True)  # It would describe the model that was replaced.


def learnt_from(data: Dataset) -> Tensor:
    """Return the fingerprints of the training and validation images."""
    return torch.cat([data.train.fingerprints, data.val.fingerprints])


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
