"""From a file of delimited text or JSON records to a header and rows of cells."""

import csv
import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from orthokit._core.errors import InputError
from orthokit._core.limits import MOST_TABLE_BYTES
from orthokit.data.readers.files import is_image_name

Line = tuple[int, list[str]]
"""A row's line number, and its cells without the empty ones at its end."""
Evidence = Callable[[str], int]
"""How surely a cell names an image: 0 not at all, 1 by its suffix, 2 by a file's name, 3 by its path."""
Titles = Callable[[list[str]], int]
"""How surely a row is the header: 0 not at all, 1 by the path's title, 2 by the label's too."""

_DELIMITERS = ",;\t| "
_ROWS_SEARCHED = 60


class Grid(NamedTuple):
    """A table's rows. Without a header, the titles are empty."""

    titles: list[str]
    lines: list[Line]
    delimiter: str = ","


def is_table(name: str) -> bool:
    """Return whether a file's name allows it to be a table."""
    return name.lower().endswith((".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json"))


def is_workbook(name: str) -> bool:
    """Return whether a file is a spreadsheet program's own, and not the lock that Excel puts beside one."""
    return name.lower().endswith((".xlsx", ".xlsm", ".xls", ".ods", ".numbers")) and not name.startswith("~$")


def read_grid(path: Path, usual_titles: Titles, evidence: Evidence) -> Grid | None:
    """Return a file's rows, or None if its start has neither a known header nor the name of an image."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(2**16)
    if path.suffix.lower().endswith(("json", "jsonl")):
        is_list = start.lstrip().startswith("[")
        named = any(evidence(text.replace("\\/", "/")) for text in start.split('"')[1:4000:2])
        return _records(path, is_list) if named and (is_list or path.suffix.lower() != ".json") else None
    head = start.replace("\0", "").splitlines(keepends=True)  # UTF-16 gets this far, to be named below.
    starts = {mark: list(islice(_lines(head, mark, lambda _: 0), _ROWS_SEARCHED)) for mark in _DELIMITERS}
    for mark, lines in starts.items():
        for number, cells in lines:
            if any(map(is_image_name, cells)):
                break  # The header, if there is one, is above the first image.
            if usual_titles(cells) == 2 and (mark != " " or all(len(row) <= len(cells) for _, row in lines)):
                rows = _lines(_text(path), mark, evidence)
                # Tables that were joined end to end repeat the header.
                return Grid(cells, [row for row in rows if row[0] > number and row[1] != cells], mark)
    fits = {mark: _fit(lines, evidence) for mark, lines in starts.items()}
    mark = max(fits, key=fits.__getitem__)
    if not fits[mark][0]:
        return None
    return _untitled(list(_lines(_text(path), mark, evidence)), mark, usual_titles, evidence)


def _text(path: Path) -> list[str]:
    if path.stat().st_size > MOST_TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit for a table, {MOST_TABLE_BYTES >> 30} GiB.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.readlines()
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error


def _lines(text: list[str], mark: str, evidence: Evidence) -> Iterator[Line]:
    """Yield each row that has content. A quotation mark with no partner does not swallow the next rows."""

    def reader(start: int, stop: int) -> Any:
        lines = map(text.__getitem__, range(start, stop))
        return csv.reader(lines, delimiter=mark, skipinitialspace=mark != "\t")

    def is_row(line: str) -> bool:
        cells = [cell.strip('" \n') for cell in line.split(mark)]
        return len(cells) > 1 and any(is_image_name(cell) or evidence(cell) for cell in cells)

    first, done, rows = 0, 0, reader(0, len(text))
    while done < len(text):
        try:
            cells = next(rows)
        except csv.Error:  # The cell grew past the module's limit.
            cells = None
        end = first + rows.line_num
        if cells is None or (end > done + 1 and any(map(is_row, text[done + 1 : end]))):
            *cells, unclosed = next(csv.reader([text[done][: csv.field_size_limit()]], rows.dialect))
            opened, *rest = unclosed.split(mark)
            cells += [f'"\n{opened}', *rest]  # The line break makes it an error in a column that is used.
            first = end = done + 1
            rows = reader(first, len(text))
        cells = [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield done + 1, cells
        done = end


def _usual_width(lines: list[Line]) -> int:
    counts = Counter(len(cells) for _, cells in lines)
    return max(sorted(counts), key=counts.__getitem__, default=0)


def _fit(lines: list[Line], evidence: Evidence) -> tuple[int, int]:
    """The right delimiter leaves the names whole, and gives the rows one width."""
    width = _usual_width(lines)
    regular = sum(len(cells) == width > 1 for _, cells in lines)
    return sum(max(map(evidence, cells[:50])) for _, cells in lines), regular


def _untitled(lines: list[Line], mark: str, usual_titles: Titles, evidence: Evidence) -> Grid:
    """The rows start at the first that names an image, or has a value that is also found below it."""
    head = lines[:_ROWS_SEARCHED]
    scores: Counter[int] = Counter()
    for _, cells in head:
        for column, cell in enumerate(cells[:50]):
            scores[column] += evidence(cell) + 3 * is_image_name(cell)
    [(column, _)] = scores.most_common(1)

    def names_image(cells: list[str]) -> bool:
        return any(map(is_image_name, cells)) or any(map(evidence, cells[column : column + 1]))

    first = next((index for index, (_, cells) in enumerate(head) if names_image(cells)), 0)
    below = (
        {pair for _, cells in lines[first:] if names_image(cells) for pair in enumerate(cells)}
        if first
        else set()
    )
    first = next((index for index in range(first) if below.intersection(enumerate(lines[index][1]))), first)
    width = _usual_width(lines[first:])
    if above := [index for index in range(first) if len(lines[index][1]) >= width]:
        top = max(above, key=lambda index: (usual_titles(lines[index][1]), index))
        header = lines[top][1]
        if top == first - 1 or usual_titles(header):
            return Grid(header, [line for line in lines[top + 1 :] if line[1] != header], mark)
    return Grid([""] * width, lines[first:], mark)


def _records(path: Path, is_list: bool) -> Grid:
    text = _text(path)
    found: list[tuple[int, dict[str, list[str]]]] = []
    number = 0
    try:
        for number, item in enumerate(json.loads("".join(text)) if is_list else text, 1):
            if is_list or item.strip():
                found.append((number, {}))
                _flatten(item if is_list else json.loads(item), "", found[-1][1])
    except (ValueError, RecursionError) as error:
        where = f"Line {number} of {path}" if number else path
        raise InputError(f"{where} is not valid JSON: {error}.") from error
    titles = list(dict.fromkeys(title for _, record in found for title in record))
    if len(titles) * len(found) > MOST_TABLE_BYTES // 8:
        raise InputError(
            f"The records of {path} have {len(titles):,} different keys. Give them the same ones."
        )
    return Grid(titles, [(n, [_cell(record.get(title, [])) for title in titles]) for n, record in found])


def _flatten(value: Any, title: str, record: dict[str, list[str]]) -> None:
    """Give each nested key a column, titled as in ``data.image``."""
    if isinstance(value, dict):
        for key, inner in value.items():
            _flatten(inner, f"{title}.{key}" if title else key, record)
    elif isinstance(value, list):
        for inner in value:
            _flatten(inner, title, record)
    elif value is not None:
        record.setdefault(title, []).append(unicodedata.normalize("NFC", str(value).strip()))


def _cell(values: list[str]) -> str:
    different = list(dict.fromkeys(values))
    return json.dumps(different) if len(different) > 1 else "".join(different)
