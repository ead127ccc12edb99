"""The errors that mark a mistake in what the caller gave, and lists for their messages."""

from collections.abc import Callable, Iterable
from typing import Any


class InputError(ValueError):
    """Bad data, an impossible option or an unsuitable model. The message names the cause and the fix."""


class Diverged(InputError):
    """Training made the loss infinite or NaN."""


class Damaged(InputError):
    """A file that we stored is no longer as it was written."""

    def __init__(self, path: object, advice: str = "Copy it again.") -> None:
        super().__init__(f"{path} is damaged. {advice}")


def some(items: Iterable[Any], shown: int = 3, name: Callable[[Any], str] = str) -> str:
    """Name the first few items, for a message."""
    items = list(items)
    rest = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(map(name, items[:shown])) + rest
