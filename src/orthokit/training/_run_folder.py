"""The folder that holds a run's files."""

import csv
import io
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors.torch import load_file, save
from torch import Tensor

from orthokit.data import fingerprints
from orthokit.errors import InputError
from orthokit.training._experiment import Outcome
from orthokit.training._model_file import model_bytes
from orthokit.training._plan import Plan, settings

MODEL, METRICS, HISTORY, SEEN = "model.safetensors", "metrics.json", "history.csv", "seen.safetensors"
_LOCK = ".lock"


@contextmanager
def claim(out: Path | None, name: str, *, overwrite: bool) -> Iterator[Path]:
    """Yield a folder for this run alone. If the run fails, a folder made for it is removed again."""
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
            if not overwrite and any((folder / file).exists() for file in (MODEL, METRICS, HISTORY, SEEN)):
                raise InputError(f"{folder} already holds a run. Choose another --out, or pass --overwrite.")
            yield folder
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink(missing_ok=True)
            if made:
                folder.rmdir()  # Succeeds only if nothing was written.


def write_run(folder: Path, plan: Plan, outcome: Outcome) -> None:
    """Write every file in full before any replaces an older one."""
    table = io.StringIO()
    writer = csv.DictWriter(
        table, list(outcome.history[0]) if outcome.history else ["epoch"], lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(outcome.history)
    seen = torch.cat([fingerprints(split.pixels) for split in (plan.data.train, plan.data.val)])
    contents = {
        MODEL: model_bytes(outcome.model, plan.blueprint, settings(plan)),
        METRICS: (json.dumps(outcome.metrics, indent=2) + "\n").encode(),
        HISTORY: table.getvalue().encode(),
        SEEN: save({"fingerprints": seen}),
    }
    drafts = {name: folder / f".{name}.partial" for name in contents}
    try:
        for name, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(contents[name])
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def model_path(run: str | os.PathLike[str]) -> Path:
    """Return the model file of a run folder, or the file itself."""
    path = Path(run).expanduser()
    path = path / MODEL if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give the folder that orthokit train wrote, or its {MODEL}.")
    return path


def seen_images(model_file: Path) -> Tensor | None:
    """Return the fingerprints of the images that a model learnt from, if it is still in its run folder."""
    path = model_file.with_name(SEEN)
    return load_file(path)["fingerprints"] if model_file.name == MODEL and path.exists() else None


def _new_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
