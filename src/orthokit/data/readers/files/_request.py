"""What the user asked for, and the commands that would settle a doubt."""

import glob
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from fnmatch import translate
from functools import cached_property

from orthokit._core.errors import InputError

Key = tuple[str, ...]
"""The names of the folders that lead from the root to a file."""
File = tuple[Key, str]
Readings = Mapping[str, Mapping[str, str]]
"""What each reading means, and the options that ask for it."""


class Doubt(InputError):
    """A problem that options could settle: by one of the plausible readings, or by a way round it."""

    def __init__(self, problem: str, readings: Readings, ways_round: Readings | None = None) -> None:
        super().__init__(problem)
        self.readings, self.ways_round = readings, ways_round or {}


@dataclass(frozen=True)
class Request:
    """A path as it was typed, and the options of ``open_source``."""

    data: str
    labels: str | None = None
    images: str | None = None
    split_column: str | None = None
    exclude: str | None = None
    group: str | None = None

    @property
    def labels_on_paths(self) -> bool:
        """Whether ``labels`` names a part of each file's path, and not a column."""
        return self.labels in ("folders", "subfolders", "filenames")

    def excludes(self, file: File) -> bool:
        """Return whether a pattern matches a path or a folder on it. With no slash, it may at any depth."""
        return bool(self.exclude) and self._excluded.fullmatch(relative(file)) is not None

    @cached_property
    def _excluded(self) -> re.Pattern[str]:
        choices = []
        for given in (self.exclude or "").replace("\\", "/").split(","):
            pattern = given.strip().rstrip("/")
            starts = [""] if "/" in pattern else ["", "*/"]
            pattern = pattern.removeprefix("./")
            choices += [translate(start + pattern + end) for start in starts for end in ("", "/*")]
        return re.compile("|".join(choices))

    def without(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the option that leaves out these files or folders too."""
        patterns = ["./" + glob.escape(path).replace(",", "?") for path in paths]
        return {"exclude": ",".join(filter(None, [self.exclude, *patterns]))}

    @property
    def command(self) -> str:
        """The command that makes this request."""
        options = asdict(self)
        command = ["orthokit", "train", options.pop("data")]
        for name, value in options.items():
            command += [f"--{name.replace('_', '-')}", value] if value else []
        return shlex.join(command)


def relative(file: File) -> str:
    """Return a file's path from the root."""
    return "/".join((*file[0], file[1]))
