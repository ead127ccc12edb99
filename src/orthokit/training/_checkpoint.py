"""The checkpoint of an unfinished run."""

import io
import pickle
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import serialization

from orthokit._core.errors import Damaged, InputError
from orthokit._core.files import replace_files
from orthokit._core.hardware import is_out_of_memory
from orthokit.config.run_config import ModelSpec
from orthokit.inference import check_probe, load_weights_, probe_of
from orthokit.training._loop import TrainState

_VERSION = 2
# However slow the disk, saving takes no more of a run's time than this.
_SAVING_SHARE = 0.05


class Checkpointer:
    """Holds a run's state, and if given a path, saves it there every so many seconds."""

    def __init__(
        self, state: dict[str, Any] | None = None, path: Path | None = None, every: float = 0
    ) -> None:
        self._state, self._path, self._every = state or {}, path, every
        self.started = "model" in self._state
        self._due = time.perf_counter() + every

    def restore(self, model: nn.Module, spec: ModelSpec) -> TrainState:
        """Give the model its saved weights, if there are any, and return how far it had come."""
        if self.started:
            load_weights_(model, self._state.pop("model"))
            check_probe(model, spec, self._state.get("probe", ()))
        return TrainState(**self._state.pop("progress", {}))

    def begin(self) -> None:
        """Mark the run as under way, so that even its first moments can be resumed."""
        if not self.started:
            self._write({})

    def maybe_save(self, model: nn.Module, spec: ModelSpec, progress: Callable[[], TrainState]) -> None:
        """Save, if it is time to."""
        if self._path is not None and time.perf_counter() >= self._due:
            contents = {
                "progress": vars(progress()),
                "model": model.state_dict(),
                "probe": probe_of(model, spec),
            }
            start = time.perf_counter()
            self._write(contents)
            self.started, end = True, time.perf_counter()
            self._due = end + (self._every and max(self._every, (end - start) / _SAVING_SHARE))

    def discard(self) -> None:
        """Remove the saved state."""
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _write(self, contents: dict[str, Any]) -> None:
        if self._path is not None:
            # Through a buffer, so that a full disk is an OSError that names the file.
            with serialization.config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
                torch.save(self._state | contents | {"version": _VERSION}, buffer := io.BytesIO())
            replace_files({self._path: buffer.getbuffer()})


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a saved state. Only tensors and plain values are accepted, never code."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes a checksum for each part, and reads none.
            if part := archive.testzip():
                raise zipfile.BadZipFile(part)
        state = torch.load(path, "cpu", weights_only=True)
        version = state["version"]
    except (
        RuntimeError,
        ValueError,
        EOFError,
        KeyError,
        TypeError,
        zipfile.BadZipFile,
        pickle.UnpicklingError,
    ) as error:
        if is_out_of_memory(error):
            raise
        raise Damaged(path, "Pass --overwrite instead of --resume, to start again.") from error
    if version > _VERSION:
        raise InputError(f"{path} was written by a newer orthokit. Upgrade to resume it.")
    return state
