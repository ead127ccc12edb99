"""Which column of a table is which: by an option, by its title, or by its values."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache

from orthokit._core.errors import InputError
from orthokit.data.readers.files import (
    Doubt,
    Request,
    is_image_name,
    is_missing,
    plain_split,
    split_in,
    words,
)
from orthokit.data.readers.tables._cells import Evidence, Grid
from orthokit.data.readers.tables._groups import group_rank, groups_in, is_group_title, looks_like_ids

# Each column's usual titles, in groups: a title from an earlier group wins.
_TITLES = {
    "path": (
        ("path", "filepath", "imagepath", "imgpath"),
        ("file", "filename", "fname", "image", "imagename", "imagefile", "img", "photo"),
        ("id", "imageid"),
    ),
    "label": (
        ("label",),
        ("class", "classname", "category", "target"),
        ("labelname", "categoryname", "choice", "diagnosi", "specie", "breed"),
        ("classid", "labelid", "categoryid"),
    ),
    "split": (("split", "subset", "set"),),
}
_SURE_LABELS = 2  # A title from these first groups is taken even beside a rival.
_CLASS_WORDS = {
    *("label", "labels", "class", "classes", "category", "target", "species", "breed"),
    *("diagnosis", "dx", "finding", "findings", "disease", "pathology"),
}
_BOOKKEEPING = {"annotator", "width", "height", "xmin", "xmax", "ymin", "ymax", "at", "date", "time", "url"}
_FOLDS = {"fold", "kfold", "partition", "phase"}
_TRUE = re.compile(r"1([.,]0+)?(e[-+]?0+)?|true|yes", re.IGNORECASE)
_FALSE = re.compile(r"0([.,]0+)?(e[-+]?0+)?|false|no", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_SAMPLE = 100


def usual_titles(cells: list[str]) -> int:
    """Return 2 if a row has usual titles for the path and the label, and 1 if for the path alone."""
    return 0 if not _titled(cells, "path") else 2 if _titled(cells, "label") else 1


def _titled(cells: Sequence[str], role: str, tiers: int | None = None) -> list[int]:
    last = (re.sub(r"^.*\.(?=\w{3})", "", cell).casefold() for cell in cells)
    titles = [re.sub(r"[\W_]|s$", "", title.replace("class", "class_")) for title in last]
    groups = (
        [index for index, title in enumerate(titles) if title in group] for group in _TITLES[role][:tiers]
    )
    return next(filter(None, groups), [])


class Columns:
    """Finds each role's column, and refuses where two fit."""

    def __init__(self, grid: Grid, name: str, request: Request, evidence: Evidence) -> None:
        self.titles, self.name, self.request, self._evidence = grid.titles, name, request, evidence
        self._rows = [cells for _, cells in grid.lines]
        self._values: dict[int, list[str]] = {}
        self._all = range(len(self.titles))

    def values(self, column: int) -> list[str]:
        """Return a column's cell in each row."""
        if column not in self._values:
            self._values[column] = [cells[column] if column < len(cells) else "" for cells in self._rows]
        return self._values[column]

    def sample(self, column: int) -> list[str]:
        """Return some cells from all along a column."""
        return self.values(column)[:: len(self._rows) // _SAMPLE + 1]

    def option(self, column: int) -> str:
        """Return how an option names a column."""
        title = self.titles[column]
        clear = self.titles.count(title) == 1 and re.fullmatch(r"[^\W\d][\w .]*", title)
        return (
            title
            if clear and title not in ("none", "folders", "subfolders", "filenames")
            else str(column + 1)
        )

    def shown(self, column: int) -> str:
        """Return how a message names a column."""
        return repr(self.titles[column]) if self.titles[column] else str(column + 1)

    def named(self, option: str | None) -> int | None:
        """Return the column that an option names, by its title or its number from 1."""
        if option and option.isdecimal() and 0 < int(option) <= len(self.titles):
            return int(option) - 1
        for same in (str, str.casefold):
            if option and same(option.strip()) in (titles := list(map(same, self.titles))):
                return titles.index(same(option.strip()))
        return None

    @cached_property
    def path(self) -> int | None:
        """The column of image files."""
        if (asked := self.named(self.request.images)) is not None:
            return asked
        titled = _titled(self.titles, "path")
        # Any column of small numbers fits files that are numbered, so names with a suffix come first.
        found = self._mostly(is_image_name, titled) or self._mostly(is_image_name, self._all)
        found = found or self._mostly(self._evidence, titled)
        if not found and (found := self._mostly(self._evidence, self._all)):
            most = max(len(set(self.values(column))) for column in found)
            found = [column for column in found if len(set(self.values(column))) == most]
        if len({tuple(re.split(r"[/\\]", cell)[-1] for cell in self.sample(c)) for c in found}) == 1:
            longest = max(found, key=lambda column: len("".join(self.sample(column))))
            if all(
                a.endswith(b)
                for c in found
                for a, b in zip(self.sample(longest), self.sample(c), strict=True)
            ):
                return longest
        return self._only(found or titled, "name the images", "images")

    @cached_property
    def split(self) -> int | None:
        """The column that gives each row's split."""
        if self.request.split_column:
            return None if self.request.split_column == "none" else self.named(self.request.split_column)
        taken = {self.path, self.named(self.request.labels)}
        if not self.request.labels:
            taken.update(_titled(self.titles, "label"))
        free = [column for column in self._all if column not in taken]
        found = [column for column in _titled(self.titles, "split") if column in free]
        found = found or [column for column in free if self._holds_splits(column)]
        return self._only(found, "give the split", "split_column", {"Neither": {"split_column": "none"}})

    def split_of(self, cell: str) -> str | None:
        """Return the split that a cell of the split column means."""
        marked = None if self.split is None else split_in(self.titles[self.split])
        if marked and truth(cell) is not None:
            return marked if truth(cell) else "test" if marked == "train" else "train"
        return split_in(cell)

    def group(self, labels: list[int]) -> int | None:
        """Return the column whose equal values must stay on one side of a cut."""
        if self.request.group:
            return None if self.request.group == "none" else self.named(self.request.group)
        free = (column for column in self._all if column not in (self.path, self.split, *labels))
        ranks = {c: rank for c in free if (rank := group_rank(self.titles[c], self.values(c)))}
        return min(ranks, key=ranks.__getitem__, default=None)

    def unused_groups(self, labels: list[int], group: int | None) -> list[int]:
        """Return the columns that look like groups, and that a cut could part."""
        if self.request.group:
            return []
        used = [] if group is None else groups_in(self.values(group))

        def is_parted(column: int) -> bool:
            pairs = {pair for pair in zip(groups_in(self.values(column)), used, strict=False) if pair[0]}
            return not used or len(pairs) > len(dict(pairs))

        return [
            c
            for c in self._all
            if c not in (self.path, self.split, group, *labels)
            and not self._is_noted(c)
            and looks_like_ids(self.titles[c], self.values(c))
            and not any(self._same_classes(c, label) for label in labels)
            and is_parted(c)
        ]

    @property
    def folds(self) -> list[int]:
        """Columns that seem to give a split, but in a code that is not known."""
        found = [column for column in self._all if _FOLDS.intersection(words(self.titles[column]))]
        return found if self.split is None and not self.request.split_column else []

    def certain_labels(self, folders: Callable[[], Collection[str]]) -> list[int]:
        """Return the label's column, or the one-hot columns, if more than a lack of rivals marks them."""
        if asked := self.request.labels:
            parts = [asked] if self.named(asked) is not None else asked.split(",")
            found = [column for part in parts if (column := self.named(part)) is not None]
            return found if len(found) == len(parts) else []
        titled = [column for column in _titled(self.titles, "label") if column not in (self.path, self.split)]
        if titled:
            is_sure = titled[0] in _titled(self.titles, "label", _SURE_LABELS)
            self._only(titled if is_sure else titled + self.rivals(titled), "hold the classes", "labels")
            return titled
        if self._one_hot and set(self.candidates) <= set(self._one_hot):
            return self._one_hot
        rivals = [column for column in self._free if not self._is_numeric(column)] if self._free[1:] else []
        return [c for c in rivals if all(value in folders() for value in set(self.values(c)))][:1]

    def rivals(self, labels: list[int]) -> list[int]:
        """Return the columns that are titled as classes too, and that give other ones."""
        if self.request.labels or len(labels) != 1:
            return []
        said = {c: [w for w in words(self.titles[c]) if w not in ("id", "name")] for c in self._free}
        titled = [c for c in self._free if c not in labels and _CLASS_WORDS.intersection(said[c][-1:])]
        return [c for c in titled if c in self.candidates and not self._same_classes(c, labels[0])]

    def guessed_labels(self) -> list[int]:
        """Return the one column whose values could be classes, if there is one."""
        found = sorted(self.candidates, key=self._is_numeric)
        if all(self._same_classes(found[0], column) for column in found[1:]):  # Names beside their numbers.
            return found[:1]
        readings = {}
        if self._one_hot:
            readings["One-hot columns"] = {"labels": ",".join(map(self.option, self._one_hot))}
        self._only(
            [c for c in self.candidates if c not in self._one_hot], "hold the classes", "labels", readings, 1
        )
        return []

    @cached_property
    def candidates(self) -> list[int]:
        """The columns whose values repeat as classes do."""
        found = []
        for column in self._free:
            values = [value for value in self.values(column) if value]
            if (
                1 < len(set(values)) <= max(2, len(values) // 2)
                and 2 * len(values) > len(self._rows)
                and not self._is_noted(column)
            ):
                found.append(column)
        return found

    @cached_property
    def _free(self) -> list[int]:
        taken = (
            self.path,
            self.split,
            None if self.request.group == "none" else self.named(self.request.group),
        )
        return [c for c in self._all if c not in taken and not is_group_title(self.titles[c])]

    def _is_noted(self, column: int) -> bool:
        title = words(self.titles[column])
        return bool(_BOOKKEEPING.intersection(title[-1:]) or _FOLDS.intersection(title))

    @cached_property
    def _binary(self) -> list[int]:
        return [c for c in self._all if self.titles[c] and c != self.path and self._is_binary(c)]

    def _is_binary(self, column: int) -> bool:
        """A few cells may be spoilt, to be named by their lines, but no other number may occur."""
        counts = Counter(self.values(column))
        odd = [cell for cell in counts if truth(cell) is None]
        # A column with the same 1 in every row, such as an annotator's number, is no class among others.
        is_constant = len(self._rows) > 1 and all(map(truth, counts))
        is_spoilt = 5 * sum(counts[cell] for cell in odd) > len(self._rows)
        return not (is_constant or is_spoilt or any(map(_NUMBER.fullmatch, odd)))

    @cached_property
    def _one_hot(self) -> list[int]:
        columns = [column for column in self._binary if column != self.split]
        counts = [list(map(truth, row)).count(True) for row in zip(*map(self.values, columns), strict=True)]
        # With nothing else in the table, rows with several ones are refused as such.
        fits = 2 * counts.count(1) > len(counts) or (len(columns) > 2 and columns == self._free)
        return columns if len(columns) > 1 and fits else []

    def _holds_splits(self, column: int) -> bool:
        title = self.titles[column]
        if column in self._binary:
            said = [word for word in words(title) if word not in ("is", "in", "for")]
            # Among one-hot columns, "train" is a vehicle.
            marked = len(said) < len(words(title)) or len(self._binary) < 3
            return marked and plain_split(" ".join(said)) is not None and any(map(truth, self.values(column)))
        found = [plain_split(cell) for cell in self.values(column) if cell and not is_missing(cell)]
        if all(found) and found and set(found) != {"train"}:
            return len(set(found)) > 1 or set(found) == {"test"} or self.values(column).count("") > 0
        return "train" in found and len(set(found) - {None}) > 1 and 2 * found.count(None) < len(found)

    def _mostly(self, test: Callable[[str], object], columns: Sequence[int]) -> list[int]:
        return [
            c for c in columns if 2 * sum(bool(test(cell)) for cell in self.sample(c)) > len(self.sample(c))
        ]

    def _is_numeric(self, column: int) -> bool:
        return all(re.fullmatch(r"[-+\d.e]*", cell) for cell in self.sample(column))

    def _same_classes(self, one: int, other: int) -> bool:
        first, second = self.values(one), self.values(other)
        return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))

    def _only(
        self,
        found: list[int],
        role: str,
        option: str,
        more: dict[str, dict[str, str]] | None = None,
        least: int = 2,
    ) -> int | None:
        if len(found) < least:
            return found[0] if found else None
        readings = {f"Column {self.shown(c)}": {option: self.option(c)} for c in found[:10]}
        names = " and ".join(map(self.shown, found[:10]))
        raise Doubt(f"In {self.name}, columns {names} could each {role}.", readings | (more or {}))

    def missing(self, option: str) -> InputError:
        """Return the error for an option that names no column."""
        return InputError(
            f"{self.name} has no column {option!r}. It has: {', '.join(map(self.shown, self._all))}."
        )


@lru_cache(256)
def truth(cell: str) -> bool | None:
    """Return what a cell of a yes-or-no column says, or None if it is neither."""
    return True if _TRUE.fullmatch(cell) else False if _FALSE.fullmatch(cell) else None
