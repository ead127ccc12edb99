"""What a table says of each image that it names."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

from orthokit._core.errors import InputError, some
from orthokit.data.readers.files import (
    Doubt,
    File,
    Key,
    Request,
    is_image_name,
    is_missing,
    plain_label,
    relative,
    split_in,
)
from orthokit.data.readers.tables._cells import Grid, read_grid
from orthokit.data.readers.tables._columns import Columns, truth, usual_titles
from orthokit.data.readers.tables._groups import groups_in, looks_merged
from orthokit.data.readers.tables._locator import Locator

_PROBLEMS_SHOWN = 20
_NO_IMAGE = "there is no image"
_CONTROL = re.compile(r"[\0-\x1f]")
_SEVERAL = re.compile(r"""(\{"\w+": ?)?\[\s*["'].*["']\s*,\s*["'].*\]\}?""")


class Row(NamedTuple):
    """An image, and whatever the table knows of it."""

    file: File
    label: str | None
    split: str | None
    group: str | None


@dataclass
class Table:
    """The rows of a table, and how it was read."""

    file: File
    rows: list[Row] = field(default_factory=list)
    origin: str = ""
    """The columns that hold its labels, for the summary. Empty if it has none."""
    option: str = ""
    """The value of ``labels`` that asks for those columns."""
    certain: bool = False
    """Whether those columns are known to be labels, and are not just the only ones that could be."""
    has_splits: bool = False
    """Whether a column gives the splits, and not just the table's name."""
    group_column: str = ""
    """How a message names the column of groups."""
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Its path from the root."""
        return relative(self.file)


class _BadRow(Exception):
    """What is wrong with one row."""


def read_table(path: Path, locator: Locator, request: Request) -> Table:
    """Read the table that the user gave."""
    reader = TableReader(path, ((), path.name), locator, request, given=True)
    columns = reader.columns
    if columns and not reader.grid.lines:
        raise InputError(f"{path} lists no images.")
    labels: list[int] = []
    if (
        columns
        and request.images
        and columns.named(request.images) is None
        and not Path(request.images).is_dir()
    ):
        raise InputError(f"--images {request.images} is neither a folder nor a column of {path}.")
    if columns and columns.path is not None:
        if request.split_column not in (None, "none") and columns.split is None:
            raise columns.missing(request.split_column or "")
        if request.group not in (None, "none") and columns.group([]) is None:
            raise columns.missing(request.group or "")
        if request.labels_on_paths:
            return reader.read(columns, [])
        labels = columns.certain_labels(reader.folder_names)
        if request.labels and not labels:
            raise columns.missing(request.labels)
        if len(columns.titles) == 2:  # Whatever their titles, two columns leave no doubt.
            labels = labels or [column for column in (0, 1) if column not in (columns.path, columns.split)]
        labels = labels or columns.guessed_labels()
    if not (columns and labels):
        raise InputError(
            f"Cannot tell which columns of {path} to read. Title them path and label, "
            "with commas, semicolons or tabs between the columns."
        )
    return reader.read(columns, labels)


class TableReader:
    """Reads a table that the user has ``given``, or one that was found in a folder."""

    def __init__(self, path: Path, file: File, locator: Locator, request: Request, *, given: bool) -> None:
        self.path, self.locator, self.request, self.given = path, locator, request, given
        self.table, self.home, self._loose = Table(file), file[0], False
        named = None if given or request.split_column == "none" else split_in(file[1])
        self.named_split = None if named == "unlabelled" else named
        self.folder_names = cache(lambda: {part for key in locator.listing.images for part in key})
        self._namesakes: dict[tuple[str, str | None], dict[str | None, list[File]]] = {}
        self._label_counts: Counter[str] = Counter()
        self._usual_folder = self.home
        evidence = cache(self._evidence)
        grid = read_grid(path, usual_titles, evidence)
        self.grid = grid or Grid([], [])
        self.columns = (
            Columns(grid, str(path) if given else self.table.name, request, evidence) if grid else None
        )

    def _evidence(self, cell: str) -> int:
        if self.locator.find(cell, self.home):
            return 3
        return 2 if self.locator.find(cell, self.home, loose=True) else int(is_image_name(cell))

    def read(self, columns: Columns, labels: list[int]) -> Table:
        """Check every row, and find its file."""
        assert columns.path is not None
        cells = columns.sample(columns.path)
        # Where some paths are right, a file of the same name elsewhere is no stand-in for a missing one.
        self._loose = not any(self.locator.find(cell, self.home) for cell in cells)
        folders = [key for cell in cells for key, _ in self._find(cell)[:1]]
        self._usual_folder = tuple(commonprefix(folders)) or self.home  # noqa: RUF071, they are tuples
        self._label_counts.update(columns.values(labels[0]) if len(labels) == 1 else ())
        group = columns.group(labels)
        problems = list(self._read_rows(columns, labels, group))
        is_absent = not any(self._find(cell) for cell in columns.values(columns.path))
        are_missing = len(problems) < len(self.grid.lines) and all(_NO_IMAGE in text for text in problems)
        if is_absent and (are_missing or len(problems) > _PROBLEMS_SHOWN):
            self.locator.listing.check_formats()
            names = "".join(f"\n  {cell}: No such file" for cell in cells[:3])
            raise InputError(
                f"None of the {len(self.grid.lines):,} images that {self.path} lists is in "
                f"{self.locator.root}. If their folder has moved, give it with --images FOLDER.{names}"
            )
        if problems and (self.given or labels or columns.split is not None):
            lines = [f"Correct these rows of {self.path}:", *problems[:_PROBLEMS_SHOWN]]
            if (rest := len(problems) - _PROBLEMS_SHOWN) > 0:
                lines.append(f"and {rest:,} more")
            ways_round = {}
            if any("the split is" in problem for problem in problems):
                ways_round["With no split column"] = {"split_column": "none"}
            raise Doubt("\n  ".join(lines), {}, ways_round)
        if group is not None and looks_merged(columns.values(group)):
            raise Doubt(
                f"Column {columns.shown(group)} of {self.path} seems to name each group only on the first of "
                "its rows, as a spreadsheet saves merged cells, so a group's images could land in different "
                "splits. Unmerge the cells, and fill each value down.",
                {},
                {"With no groups": {"group": "none"}},
            )
        self._describe(columns, labels, group)
        return self.table

    def _find(self, cell: str) -> list[File]:
        return self.locator.find(cell, self.home, loose=self._loose) or self.locator.uploaded(cell, self.home)

    def _read_rows(self, columns: Columns, labels: list[int], group: int | None) -> Iterator[str]:
        """Add the good rows to the table, and yield what is wrong with each of the others."""
        seen: dict[tuple[str | None, File], tuple[int, str]] = {}
        spellings: dict[str, tuple[int, str]] = {}
        groups = [None] * len(self.grid.lines) if group is None else groups_in(columns.values(group))
        for (line, cells), name in zip(self.grid.lines, groups, strict=True):
            try:
                row = self._row(cells, columns, labels, name)
            except _BadRow as problem:
                yield f"line {line}: {problem}"
                continue
            self.table.rows.append(row)
            if not (label := row.label):
                continue
            earlier, other = seen.setdefault((row.split, row.file), (line, label))
            if other.removesuffix(".0") != label.removesuffix(".0"):
                yield f"line {line}: {row.file[1]} is {label!r} here and {other!r} on line {earlier}"
                continue
            earlier, other = spellings.setdefault(plain_label(label), (line, label))
            if other != label:
                yield f"line {line}: {label!r} is nearly {other!r} of line {earlier}; spell them alike"

    def _describe(self, columns: Columns, labels: list[int], group: int | None) -> None:
        table = self.table
        table.has_splits = columns.split is not None
        if labels:
            table.origin = f"column {columns.shown(labels[0])}" if len(labels) == 1 else "the one-hot columns"
            table.option = ",".join(map(columns.option, labels))
        table.group_column = "" if group is None else columns.shown(group)
        for role, column in (("splits", columns.split), ("groups", group)):
            if column is not None and column not in labels:
                table.notes.append(f"{role} from column {columns.shown(column)}")
        for role, flag, unused in (
            ("classes", "--labels", columns.rivals(labels)),
            ("groups", "--group", columns.unused_groups(labels, group)),
        ):
            table.notes += [
                f"if column {columns.shown(c)} holds the {role}, use {flag} {shlex.quote(columns.option(c))}"
                for c in unused[:3]
            ]
        table.notes += [
            f"column {columns.shown(c)} is not read as a split" for c in columns.folds if c not in labels
        ]

    def _row(self, cells: list[str], columns: Columns, labels: list[int], group: str | None) -> Row:
        if len(cells) > len(columns.titles):
            raise _BadRow(
                f"more cells than columns; put quotation marks round any with {self.grid.delimiter!r}"
            )
        cells = cells + [""] * (len(columns.titles) - len(cells))
        assert columns.path is not None
        cell, label, split = _checked(cells[columns.path], "path"), None, self.named_split
        if len(labels) > 1:
            if (odd := next((c for c in labels if truth(cells[c]) is None), None)) is not None:
                raise _BadRow(f"{cells[odd]!r} in column {columns.shown(odd)} is neither 0 nor 1")
            marked = [columns.titles[column] for column in labels if truth(cells[column])]
            if len(marked) > 1:
                raise _BadRow(f"it is multi-label ({some(marked)}), and an image needs one class")
            label = marked[0] if marked else None
        elif labels and (self.given or cells[labels[0]]):  # An export also lists what nobody has labelled.
            label = _checked(cells[labels[0]], "label")
            if _SEVERAL.fullmatch(label):
                raise _BadRow(f"it is multi-label ({label}), and an image needs one class")
        if label and is_missing(label):
            label = None
        if columns.split is not None:
            split = columns.split_of(text := _checked(cells[columns.split], "split"))
            if split in (None, "unlabelled"):
                if label or not labels:
                    raise _BadRow(f"the split is {text!r}, and not train, val or test")
                split = None
        return Row(self._file(cell, split, label), label, split, group)

    def _files(self, cell: str, split: str | None, label: str | None) -> list[File]:
        """A name that is in every class folder is on as many rows, and is looked into only once."""
        if (cell, split) not in self._namesakes:
            if len(files := self._find(cell)) < 2:
                return files
            self._namesakes[cell, split] = self.locator.narrow(files, self.home, split)
        by_label = self._namesakes[cell, split]
        return by_label.get(label, by_label[None])

    def _file(self, cell: str, split: str | None, label: str | None) -> File:
        files = self._files(cell, split, label)
        if (self.given or label) and len(folders := dict.fromkeys(key for key, _ in files)) > 1:
            raise Doubt(
                f"{cell}, which {self.path.name} lists, is in more than one folder.",
                {f"Those in {_shown(key)}": {"images": self._option(key)} for key in list(folders)[:5]},
            )
        if len(files) > 1:
            raise _BadRow(f"{cell} could be {' or '.join(name for _, name in files[:5])}")
        if files:
            return files[0]
        # A missing file is named later, with the unreadable ones. A total or a remark has a label of its own.
        parts = Path(cell.replace("\\", "/")).parts
        if not self.given:  # A table that came with a download cannot point to files outside it.
            parts = tuple(part for part in parts if part != ".." and not Path(part).anchor)
        if not parts or (not is_image_name(cell) and self._label_counts[label or ""] == 1):
            raise _BadRow(f"{_NO_IMAGE} {cell!r} in {self.locator.root}")
        return (*self.home, *parts[:-1]) if parts[1:] else self._usual_folder, parts[-1]

    def _option(self, key: Key) -> str:
        return str(self.locator.root.joinpath(*key).absolute()) if self.given else _shown(key)


def _shown(key: Key) -> str:
    return "/".join((".", *key, ""))


def _checked(cell: str, role: str) -> str:
    if not cell:
        raise _BadRow(f"the {role} is empty")
    if _CONTROL.search(cell):
        if "\n" in cell:
            raise _BadRow(f"the {role} runs over several lines; look for a stray quotation mark")
        raise _BadRow(f"the {role} {cell!r} has a control character")
    return cell
