"""The finished runs of a study, saved one by one so that it can be stopped and continued."""

import json
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orthokit._core.distributed import World
from orthokit._core.errors import Damaged


class ResultCache:
    """Results by key, one JSON line each. It is ``legacy`` if version 0.2, with no checksums, began it."""

    def __init__(self, path: Path, world: World) -> None:
        self.path, self._writes = path, world.is_primary
        content = path.read_bytes() if world.is_primary and path.exists() else b""
        whole = content[: content.rfind(b"\n") + 1]
        if whole != content:  # A kill cut the last line short.
            os.truncate(path, len(whole))
        try:
            lines = [
                (json.loads(name), entry)
                for name, entry in map(json.loads, world.broadcast(whole).splitlines())
            ]
            self.legacy = bool(lines) and "crc32" not in lines[0][1]
            for key, entry in lines:
                if ("crc32" in entry or not self.legacy) and entry["crc32"] != _checksum(
                    key, entry["result"]
                ):
                    raise ValueError(key)
        except (ValueError, TypeError, KeyError) as error:
            raise Damaged(path, "Remove it to start again.") from error
        self.keys = [key for key, _ in lines]
        self._done = {_name(key): entry for key, entry in lines}
        self._asked: dict[str, float] = {}

    def peek(self, key: Any) -> Any:
        """Return the saved result for a key, or None."""
        return self._done.get(_name(key), {}).get("result")

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Return the saved result for a key, computing and saving it first if there is none."""
        name = _name(key)
        if name not in self._done:
            start = time.perf_counter()
            result = json.loads(json.dumps(compute()))
            entry = {
                "result": result,
                "seconds": time.perf_counter() - start,
                "crc32": _checksum(key, result),
            }
            if self._writes:
                with self.path.open("a") as file:
                    file.write(json.dumps([name, entry]) + "\n")
            self._done[name] = entry
        self._asked[name] = self._done[name]["seconds"]
        return self._done[name]["result"]

    @property
    def seconds(self) -> float:
        """The time that the results asked for so far took to compute."""
        return sum(self._asked.values())


def _name(key: Any) -> str:
    """Options that are unset are left out, so that a later release's new ones do not change a key."""
    plain = json.loads(
        json.dumps(key), object_hook=lambda fields: {k: v for k, v in fields.items() if v is not None}
    )
    return json.dumps(plain, sort_keys=True)


def _checksum(key: Any, result: Any) -> int:
    return zlib.crc32(json.dumps([_name(key), result]).encode())
