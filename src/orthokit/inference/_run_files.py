"""The files of a run folder, and finding a model among them."""

import os
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from orthokit._core.errors import InputError

MODEL, METRICS, HISTORY, SEEN = "model.safetensors", "metrics.json", "history.csv", "seen.safetensors"
REPORT, CHECKPOINT = "report.html", "resume.pt"


def model_path(run: str | os.PathLike[str]) -> Path:
    """Return the model file of a run folder, or the file itself."""
    path = Path(run).expanduser()
    path = path / MODEL if path.is_dir() else path
    if not path.is_file() and path.with_name(CHECKPOINT).exists():
        raise InputError(f"The run in {path.parent} is unfinished. Finish it with orthokit train --resume.")
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give the folder that orthokit train wrote, or its {MODEL}.")
    return path


def seen_images(model_file: Path) -> Tensor | None:
    """Return the fingerprints of the images that a model learnt from, if it is still in its run folder."""
    path = model_file.with_name(SEEN)
    try:
        return load_file(path)["fingerprints"] if model_file.name == MODEL and path.exists() else None
    except (SafetensorError, KeyError) as error:
        raise InputError(f"{path} is damaged. Copy it again, or remove it.") from error
