"""One code for each class."""

import math

import torch
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit.codes._families import FAMILIES
from orthokit.codes._limits import check_size

_SHORTEST_DEFAULT, _LONGEST_DEFAULT = 16, 512
# ±1 codes are chosen when their smallest distance is at least this fraction of the best family's.
_NEARLY = 0.9


def codebook(num_classes: int, length: int | None = None, family: str = "auto", seed: int = 0) -> Tensor:
    """Return ``(num_classes, length)`` distinct codes of norm ``sqrt(length)``, in float32 on the CPU.

    ``family`` is ``auto`` (see :func:`choose_family`), ``hadamard``, ``walsh``, ``kasami``,
    ``kasami-large``, ``m-sequence``, ``gold``, ``simplex``, ``orthogonal`` or ``frame``.
    ``seed`` decides which of the family's codes goes to which class.

    >>> codes = codebook(1000, 512)
    >>> float((codes @ codes.T).fill_diagonal_(0).max())
    0.0
    """
    _check_request(num_classes, family)
    if length is None:
        length = default_length(num_classes, family)
    if length < 1:
        raise InputError(f"The code length must be positive, not {length}.")
    check_size(num_classes, length)
    # The codes are real numbers even inside a meta-device build, and exact inside autocast.
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        if family == "auto":
            family = choose_family(num_classes, length)
        source = FAMILIES[family]
        if (capacity := source.capacity(length)) < num_classes:
            raise InputError(
                f"The {family} family has {capacity or 'no'} codes of length {length}, but {num_classes} "
                f"classes need one each. Use the family auto, or length {source.natural_length(num_classes)}."
            )
        return source.draw(num_classes, length, torch.Generator().manual_seed(seed)).float().contiguous()


def choose_family(num_classes: int, length: int) -> str:
    """Return the family with the smallest largest cosine, or a ±1 family that is nearly as well separated.

    >>> choose_family(10, 64), choose_family(3, 64), choose_family(5000, 512)
    ('hadamard', 'simplex', 'gold')
    """
    able = [name for name, family in FAMILIES.items() if family.capacity(length) >= num_classes]
    if not able:
        raise InputError(
            f"Codes of length {length} are too short for {num_classes} classes. "
            f"Use at least {math.ceil(math.log2(num_classes))}, or leave the length unset."
        )

    def distance(name: str) -> float:
        return math.sqrt(1 - FAMILIES[name].cosine(num_classes, length))

    binary = max((name for name in able if FAMILIES[name].is_binary(length)), key=distance, default=None)
    # A frame is slow to make and never has a largest cosine below 0, so try it only where it could win.
    if binary and distance(binary) >= _NEARLY:
        able = [name for name in able if name != "frame"]
    best = max(able, key=distance)
    return binary if binary and distance(binary) >= _NEARLY * distance(best) else best


def default_length(num_classes: int, family: str = "auto") -> int:
    """Return the length that :func:`codebook` chooses, without making the codes."""
    _check_request(num_classes, family)
    if family != "auto":
        return FAMILIES[family].natural_length(num_classes)
    return min(max(2 ** num_classes.bit_length(), _SHORTEST_DEFAULT), _LONGEST_DEFAULT)


def _check_request(num_classes: int, family: str) -> None:
    if num_classes < 2:
        raise InputError(f"A codebook needs at least 2 classes, not {num_classes}.")
    if family != "auto" and family not in FAMILIES:
        raise InputError(f"There is no code family {family!r}. Use auto, {', '.join(FAMILIES)}.")
