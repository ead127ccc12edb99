"""What marks a column as giving each image's group, such as its patient: its title, and its values."""

import re
from collections.abc import Sequence
from itertools import pairwise

from orthokit.data.readers.files import is_missing, words

_PEOPLE = "patient|mrn|medicalrecord|participant|donor|subject"
_THINGS = "group|video|case|lesion|study|series|exam|specimen|slide"
_ID = "id|identifier|uid|instanceuid|no|nr|num|number|name|code|ref"
_TITLE = re.compile(rf"(?P<before>{_ID})?(?:(?P<person>{_PEOPLE})|{_THINGS})s?(?P<after>(?:{_ID})*)s?")
_NEVER_CLASSES = {"group", "patient", "mrn", "video"}
_MEASURES = {"age", "year", "years", "size", "weight", "score", "count"}
_FEW = 10  # With fewer values, a column may well be the arm of a study or a kind of lesion.


def is_group_title(title: str) -> bool:
    """Return whether a title can mean little else: ``Patient No.`` or ``lesion_id``, but not ``lesion``."""
    found = _match(title)
    if not found:
        return False
    is_id = (found["before"] or found["after"]) not in ("", "name")
    return is_id or found[0].removesuffix("name").removesuffix("s") in _NEVER_CLASSES


def group_rank(title: str, cells: Sequence[str]) -> tuple[int, int] | None:
    """Return a column's place among those that could give the groups, the least first, or None."""
    if not (found := _match(title)) or not (count := len(set(groups_in(cells)) - {None})):
        return None
    if count < _FEW and not is_group_title(title):
        return None
    if found["person"]:
        return 1, count
    if count < _FEW:
        return 3, -count
    return 0 if found[0] == "group" else 2, count  # The largest groups leak least.


def _match(title: str) -> re.Match[str] | None:
    """Other words may come before an id, as in anon_patient_id. An age_group is no group of images."""
    said = words(re.sub(r"^.*\.(?=\w{3})", "", title))
    found = (_TITLE.fullmatch("".join(said[start:])) for start in range(len(said)))
    return next((m for start, m in enumerate(found) if m and (not start or m["after"].endswith("id"))), None)


def groups_in(cells: Sequence[str]) -> list[str | None]:
    """Return each cell's group, or None for a blank."""
    return [cell if cell and not is_missing(cell) else None for cell in cells]


def looks_like_ids(title: str, cells: Sequence[str]) -> bool:
    """Return whether a column has many values that each come a few times, and that measure nothing."""
    filled = list(filter(None, groups_in(cells)))
    count = len(set(filled))
    repeats = count >= _FEW and 1.1 * count <= len(filled)
    if not repeats or _match(title):
        return repeats
    is_measure = _MEASURES.intersection(words(title)) or any(
        re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in filled[:100]
    )
    return len(filled) <= count**2 and not is_measure


def looks_merged(cells: Sequence[str]) -> bool:
    """Return whether values stand only on the first of their rows, as a spreadsheet saves merged cells."""
    groups = groups_in(cells)
    filled = list(filter(None, groups))
    below = [second for first, second in pairwise(groups) if first and second in (first, None)]
    is_once = not any(below) and len(set(filled)) >= 0.9 * len(filled)
    return bool(groups[0]) and is_once and len(below) >= max(2, len(filled) / 10)
