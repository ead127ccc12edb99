"""Labelled images as they were found, before any decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from orthokit.data._pixels import Images


@dataclass(frozen=True)
class Part:
    """Some images, and for each the index of its class."""

    images: Images
    labels: NDArray[Any]


@dataclass(frozen=True)
class Source:
    """The parts that the data came in, named ``train``, ``val`` or ``test``. Unsplit is ``train``."""

    name: str
    classes: list[str]
    parts: dict[str, Part]
    mirrors: bool = False
    """Whether a mirror image is known to keep its class."""
    white: float | None = None
    """The value of white in its arrays, if their range would not tell."""
    skipped: Sequence[Path] = ()
    """Files that are not used, other than the litter of operating systems."""
