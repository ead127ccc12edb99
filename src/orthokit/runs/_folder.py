"""The folder that holds a run's files."""

import csv
import io
import itertools
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit._core.files import replace_files, spreadsheet_text
from orthokit.data import is_table
from orthokit.inference import (
    CHECKPOINT,
    FEATURES,
    HISTORY,
    METRICS,
    MODEL,
    PREDICTIONS,
    REPORT,
    SEEN,
    ModelFile,
    probe_of,
    tensor_bytes,
)
from orthokit.training import Plan, TrainResult

_LOCK = ".lock"
_FILES = (MODEL, METRICS, HISTORY, SEEN, PREDICTIONS, FEATURES, REPORT)


@dataclass(frozen=True)
class Run:
    """A finished run. It serves as the path of its folder, as in ``load(run)``."""

    path: Path
    metrics: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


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
            try:
                yield folder
            finally:
                # While it is held, so that no one locks a file that is about to lose its name.
                with suppress(OSError):
                    (folder / _LOCK).unlink()
    finally:
        with suppress(OSError):
            if made:
                folder.rmdir()  # Succeeds only if it is empty.


def refuse_if_used(folder: Path) -> None:
    """Raise if training here would replace anything."""
    if (folder / CHECKPOINT).exists():
        raise InputError(f"{folder} holds an unfinished run. Pass --resume, --overwrite or another --out.")
    if any((folder / file).exists() for file in _FILES):
        raise InputError(f"{folder} already holds a run. Choose another --out, or pass --overwrite.")


def write_run(folder: Path, plan: Plan, result: TrainResult, seen: dict[str, Tensor]) -> None:
    """Write every file in full before any replaces an older one. The metrics come last."""
    model = ModelFile(
        result.spec,
        plan.config.settings,
        result.model.state_dict(),
        result.detector,
        probe_of(result.model, result.spec),
    )
    contents = {
        MODEL: model.to_bytes(),
        HISTORY: _csv(result.history, {name: None for row in result.history for name in row} or ["epoch"]),
        SEEN: tensor_bytes(seen, {"digests": plan.data.digests(), "legacy": plan.legacy}),
        PREDICTIONS: _csv(_predictions(plan, result), _prediction_columns(result)),
    }
    if result.bank is not None:
        contents[FEATURES] = tensor_bytes(result.bank.tensors(), {"classes": result.bank.classes})
    contents[METRICS] = (json.dumps(result.metrics, indent=2) + "\n").encode()
    replace_files({folder / name: content for name, content in contents.items()})
    for name in set(_FILES) - contents.keys():  # They would describe the model that was replaced.
        (folder / name).unlink(missing_ok=True)


def _prediction_columns(result: TrainResult) -> list[str]:
    radius = [] if result.spec.certify is None else ["radius"]
    return ["path", "split", "label", "prediction", "confidence", "overlap", *radius]


def _predictions(plan: Plan, result: TrainResult) -> Iterator[dict[str, Any]]:
    """Yield a row for each image. Only one that was held out has a prediction."""
    data, path_of = result.data, _path_writer(plan)
    classes = [spreadsheet_text(name) for name in data.classes]
    found = {"val": result.val, "test" if data.test else "train": result.test}
    overlaps = {"val": data.overlaps["val", "train"], "test": ~data.unseen()}
    for name in ("train", "val", "test"):
        split, columns = getattr(data, name), dict[str, list[Any]]()
        columns["path"] = [spreadsheet_text(path_of(origin)) for origin in split.origins]
        columns["label"] = [classes[label] for label in split.labels.tolist()]
        if name in found:
            own = found[name].take(slice(len(split)))
            columns["prediction"] = [classes[label] for label in own.predicted.tolist()]
            columns["confidence"] = [f"{value:.6f}" for value in own.confidence.tolist()]
        if name == "test" and result.spec.certify is not None:
            columns["radius"] = result.test.radius.tolist()
        if name in overlaps:
            columns["overlap"] = [json.dumps(value) for value in overlaps[name].tolist()]
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True), split=name)


def _path_writer(plan: Plan) -> Callable[[Any], str]:
    """Return a function that gives a file's path from the data's folder, or from the one that holds all."""
    place, splits = plan.source.place, (plan.data.train, plan.data.val, plan.data.test)
    files = (origin for split in splits for origin in split.origins if isinstance(origin, Path))
    real = {folder: folder.resolve() for folder in {file.parent for file in files}}
    if not (real and place):
        return str
    own = place.parent if is_table(place.name) else place
    common = Path(os.path.commonpath(list(real.values())))
    within = {
        folder: path.relative_to(own if common.is_relative_to(own) else common)
        for folder, path in real.items()
    }
    return lambda file: (within[file.parent] / file.name).as_posix()


def _csv(rows: Iterable[dict[str, Any]], columns: Collection[str]) -> bytes:
    writer = csv.DictWriter(table := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return table.getvalue().encode(errors="surrogateescape")


def _new_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
