"""Labelled images listed in a table, as people and spreadsheets save it."""

import csv
import functools
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from orthokit._core.errors import InputError
from orthokit._core.limits import MOST_TABLE_BYTES
from orthokit.data.readers._folders import is_image_name
from orthokit.data.readers._source import SPLITS, Source, source_of_files

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

# Each column's usual titles, in groups: a title from an earlier group wins.
_TITLES = {
    "path": (
        ("path", "filepath", "imagepath", "imgpath"),
        ("file", "filename", "fname", "image", "imagename", "imagefile", "img", "photo"),
        ("id", "imageid"),
    ),
    "label": (("label",), ("class", "classname", "category", "target")),
    "split": (("split", "subset", "set"),),
    "group": (("group",),),
}
_ROWS_SEARCHED = 30

Row = tuple[int, list[str]]


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    first_line: int
    columns: dict[str, int]


def read_table(path: Path) -> Source:
    """Read a table with columns for the path, the label and perhaps the split. Paths are relative to it."""
    if path.stat().st_size > MOST_TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit for a table, {MOST_TABLE_BYTES >> 30} GiB.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    try:
        layout = _find_layout(text, path)
        rows = [row for row in _rows(text, layout.delimiter) if row[0] >= layout.first_line]
    except csv.Error as error:
        raise InputError(
            f"Cannot read {path}: {error}. Look for a quotation mark with no partner."
        ) from error
    locate = _locator(path.parent)
    found: dict[tuple[str, Path], tuple[int, str]] = {}
    spellings: dict[str, tuple[int, str]] = {}
    problems, groups = [], {}
    for line, cells in rows:
        if cells == layout.header:  # Tables joined end to end repeat it.
            continue
        try:
            split, file, label = _entry(cells, layout, locate)
            if "group" in layout.columns:
                groups[file] = cells[layout.columns["group"]]
            earlier, other = found.setdefault((split, file), (line, label))
            if other != label:
                raise InputError(f"{file.name} is {label!r} here and {other!r} on line {earlier}")
            earlier, other = spellings.setdefault(_plain(label), (line, label))
            if other != label:
                raise InputError(
                    f"{label!r} is nearly {other!r} of line {earlier}; spell them alike, or apart"
                )
        except InputError as problem:
            problems.append(f"\n  line {line}: {problem}")
    if problems or not found:
        listing = "".join(problems[:20]) + f"\n  and {len(problems) - 20:,} more" * (len(problems) > 20)
        raise InputError(
            f"Correct these rows of {path}:{listing}" if problems else f"{path} lists no images."
        )
    files: dict[str, list[tuple[str, Path]]] = {}
    for (split, file), (_, label) in found.items():
        files.setdefault(split, []).append((label, file))
    return source_of_files(path, files, groups=groups)


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield each row that has content, with its line number and without empty cells at its end."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    for cells in reader:
        cells = [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _find_layout(text: str, path: Path) -> _Layout:
    starts = {mark: list(islice(_rows(text[: 2**16], mark), _ROWS_SEARCHED)) for mark in ",;\t"}
    for mark, rows in starts.items():
        for line, cells in rows:
            if any(map(is_image_name, cells)):
                break  # The header, if there is one, is above the first image.
            columns = _named_columns(cells, path)
            if "path" in columns and "label" in columns:
                return _Layout(mark, cells, line + 1, columns)
    # Whatever their titles, two columns of which one holds image files leave no doubt.
    for mark, rows in starts.items():
        for line, cells in rows:
            if len(cells) == 2 and sum(images := [is_image_name(cell) for cell in cells]) == 1:
                return _Layout(mark, [], line, {"path": images.index(True), "label": images.index(False)})
    raise InputError(
        f"Cannot tell which columns of {path} to read. Title them path and label, "
        "with commas, semicolons or tabs between the columns."
    )


def _named_columns(cells: list[str], path: Path) -> dict[str, int]:
    titles = [re.sub(r"[\W_]|s$", "", cell.casefold().replace("class", "class_")) for cell in cells]
    columns = {}
    for role, groups in _TITLES.items():
        for group in groups:
            if len(matches := [index for index, title in enumerate(titles) if title in group]) > 1:
                choices = " and ".join(repr(cells[index]) for index in matches)
                raise InputError(f"{path} has columns {choices}. Title just one of them {role}.")
            if matches:
                columns[role] = matches[0]
                break
    return columns


def _entry(cells: list[str], layout: _Layout, locate: Callable[[str], Path]) -> tuple[str, Path, str]:
    if len(cells) > (len(layout.header) or 2):
        raise InputError(f"more cells than columns; put quotation marks round any with {layout.delimiter!r}")
    values = {role: cells[index] if index < len(cells) else "" for role, index in layout.columns.items()}
    for role, value in values.items():
        if not value:
            raise InputError(f"the {role} is empty")
        if "\n" in value:
            raise InputError(f"the {role} runs over several lines; look for a stray quotation mark")
        if re.search(r"[\0-\x1f]", value):
            raise InputError(f"the {role} {value!r} has a control character")
    if (split := SPLITS.get(values.get("split", "train").lower())) is None:
        raise InputError(f"the split is {values['split']!r}, and not train, val or test")
    return split, locate(values["path"]), values["label"]


def _locator(root: Path) -> Callable[[str], Path]:
    """Return a function from a cell to its file, allowing for what Windows and spreadsheets do to names."""

    @functools.cache
    def contents(folder: Path) -> dict[str, list[Path]]:
        by_name: dict[str, list[Path]] = {}
        for child in sorted(folder.iterdir()) if folder.is_dir() else ():
            for name in {child.name, child.stem if is_image_name(child.name) else child.name}:
                by_name.setdefault(_folded(name), []).append(child)
        return by_name

    def locate(cell: str) -> Path:
        relative = Path(cell.replace("\\", "/"))
        if (exact := root / relative).is_file():
            return exact
        file = root
        for part in relative.parts:
            matches = [file / part] if (file / part).exists() else contents(file).get(_folded(part), [])
            if len(matches) > 1:
                raise InputError(f"{cell} could be {' or '.join(match.name for match in matches)}")
            file = matches[0] if matches else file / part
        # A missing file is named later, with the unreadable ones, if it looks like an image at all.
        if not (file.is_file() or is_image_name(cell)):
            raise InputError(f"there is no image {cell!r} in {root}")
        return file

    return locate


def _plain(label: str) -> str:
    """Two labels that differ only by a slip of typing would become two classes. A and a may well be two."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
    return plain if len(plain) > 1 else label


def _folded(name: str) -> str:
    """Windows ignores case, macOS splits accents, and a spreadsheet turns 001 into 1."""
    return unicodedata.normalize("NFC", name).casefold().lstrip("0" if name.isdigit() else "")
