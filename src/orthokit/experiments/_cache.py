"""The finished runs of a study, saved one by one so that it can be stopped and continued."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orthokit._core.distributed import World
from orthokit._core.errors import InputError


class ResultCache:
    """Results by key, one JSON line each."""

    def __init__(self, path: Path, world: World) -> None:
        self._path = path if world.is_primary else None
        content = path.read_bytes() if world.is_primary and path.exists() else b""
        whole = content[: content.rfind(b"\n") + 1]
        if whole != content:  # A kill cut the last line short.
            os.truncate(path, len(whole))
        try:
            self._done = dict(map(json.loads, world.broadcast(whole).splitlines()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged. Remove it to start again.") from error
        self._asked: dict[str, float] = {}

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Return the saved result for a key, computing and saving it first if there is none."""
        name = json.dumps(key, sort_keys=True)
        if name not in self._done:
            start = time.perf_counter()
            line = json.dumps([name, {"result": compute(), "seconds": time.perf_counter() - start}])
            if self._path is not None:
                with self._path.open("a") as file:
                    file.write(line + "\n")
            self._done[name] = json.loads(line)[1]
        self._asked[name] = self._done[name]["seconds"]
        return self._done[name]["result"]

    @property
    def seconds(self) -> float:
        """The time that the results asked for so far took to compute."""
        return sum(self._asked.values())
