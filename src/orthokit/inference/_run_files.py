"""The files of a run folder, and finding a model among them."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor

from orthokit._core.errors import Damaged, InputError
from orthokit.inference._tensor_file import read_tensors

MODEL, METRICS, HISTORY, SEEN = "model.safetensors", "metrics.json", "history.csv", "seen.safetensors"
PREDICTIONS, FEATURES, REPORT, CHECKPOINT = (
    "predictions.csv",
    "features.safetensors",
    "report.html",
    "resume.pt",
)


def model_path(run: str | os.PathLike[str]) -> Path:
    """Return the model file of a run folder, or the file itself."""
    path = Path(run).expanduser()
    path = path / MODEL if path.is_dir() else path
    if not path.is_file() and path.with_name(CHECKPOINT).exists():
        raise InputError(f"The run in {path.parent} is unfinished. Finish it with orthokit train --resume.")
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give the folder that orthokit train wrote, or its {MODEL}.")
    return path


def read_seen(model_file: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Return the record of a model's images, and its metadata, if the model is still in its run folder."""
    path = model_file.with_name(SEEN)
    if model_file.name != MODEL or not path.exists():
        return None
    tensors, metadata = read_tensors(path)
    if not ("crc32" in metadata or "fingerprints" in tensors):
        raise Damaged(path)
    return tensors, metadata
