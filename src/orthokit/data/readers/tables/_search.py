"""Finding the tables in a folder that name its images."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from orthokit._core.errors import InputError
from orthokit.data.readers.files import Doubt, File, Request, is_image_name, relative, split_in, stem, words
from orthokit.data.readers.tables._cells import is_table
from orthokit.data.readers.tables._columns import Columns
from orthokit.data.readers.tables._locator import Locator
from orthokit.data.readers.tables._rows import Table, TableReader

_MOST_TABLES = 30  # In one folder. More are notes on single images.
_OUTPUTS = {"submission", "prediction", "predictions"}


def find_tables(locator: Locator, request: Request, aside: Collection[File]) -> list[Table]:
    """Read the tables that give a label, a split or a group to images that are not set aside."""
    found: list[tuple[TableReader, Columns, list[int]]] = []
    for file in _table_files(locator, request):
        with _way_round(file, request):
            reader = TableReader(locator.listing.path(file), file, locator, request, given=False)
            if (columns := reader.columns) and _names_images(reader, columns, aside):
                found.append((reader, columns, columns.certain_labels(reader.folder_names)))
    _check_options(found, locator, request)
    may_guess = not any(labels for _, _, labels in found)
    tables = []
    for reader, columns, certain in found:
        with _way_round(reader.table.file, request):
            labels = certain
            # Beside a table of labels, one with other titles describes the test images.
            if not (labels or request.labels) and (may_guess or not any(columns.titles)):
                labels = [] if _is_within_one_class(reader, columns) else columns.guessed_labels()
            if len(labels) == 1 and _is_placeholder(reader, columns.values(labels[0])):
                labels = []
            if labels or columns.split is not None or columns.group([]) is not None or reader.named_split:
                table = reader.read(columns, labels)
                table.certain = bool(certain)
                table.rows = [r for r in table.rows if r.file not in aside and not request.excludes(r.file)]
                tables.append(table)
    return tables


@contextmanager
def _way_round(file: File, request: Request) -> Iterator[None]:
    """The user did not ask for this table, so its faults must not be the end."""
    try:
        yield
    except InputError as error:
        if not request.labels_on_paths:
            doubt = error if isinstance(error, Doubt) else Doubt(str(error), {})
            way = {f"Without {relative(file)}": request.without([relative(file)])}
            raise Doubt(str(error), doubt.readings, {**doubt.ways_round, **way}) from error


def _table_files(locator: Locator, request: Request) -> Iterator[File]:
    listing = locator.listing
    for key, others in listing.others.items():
        names = [name for name in others if is_table(name)]
        stems = set(map(stem, listing.images.get(key, ()))) if names else set()
        names = [name for name in names if name.rpartition(".")[0] not in stems]
        for name in names if len(names) <= _MOST_TABLES else ():
            file = (key, name)
            is_wanted = _OUTPUTS.isdisjoint(words(name)) and not request.excludes(file)
            if is_wanted and listing.path(file).is_file() and _mentions_images(locator, file):
                yield file


def _mentions_images(locator: Locator, file: File) -> bool:
    try:
        with locator.listing.path(file).open(encoding="utf-8-sig", errors="replace") as opened:
            start = opened.read(2**16).replace("\0", "")
    except PermissionError:  # It is listed among the files that are not used.
        return False
    cells = [*re.split(r'[,;\t|"\n]', start)[:3000], *re.split(r'[\s,"]', start)[:3000]]
    return any(locator.find(cell.strip(), file[0], loose=True) for cell in dict.fromkeys(cells))


def _names_images(reader: TableReader, columns: Columns, aside: Collection[File]) -> bool:
    """Return whether a table is about these images, and does not just share some numbers with them."""
    if not reader.grid.lines or columns.path is None:
        return False
    cells = columns.sample(columns.path)
    found = [reader.locator.find(cell, reader.home, loose=True) for cell in cells]
    if all(file in aside for files in found for file in files):
        return False
    if not all(cell.isdecimal() for cell in cells):
        return 2 * max(sum(map(is_image_name, cells)), sum(map(bool, found))) > len(cells)
    # A list of classes or epochs is numbered too, but it is short, and its values do not repeat.
    held = sum(
        len(reader.locator.listing.images[key]) for key in {key for files in found for key, _ in files}
    )
    return (
        2 * sum(map(bool, found)) > len(cells)
        and 20 * len(reader.grid.lines) > held
        and bool(columns.candidates)
    )


def _is_within_one_class(reader: TableReader, columns: Columns) -> bool:
    """Return whether an untitled table lies in one of several like folders, as lists of boxes do."""
    home = reader.home
    if not home or any(columns.titles) or len(columns.titles) < 3 or split_in(home[-1]):
        return False
    return any(key != home and key[:-1] == home[:-1] for key in reader.locator.listing.others if key)


def _is_placeholder(reader: TableReader, labels: list[str]) -> bool:
    """One label in every row is a blank to fill in, or repeats a class folder, unless it is a small split."""
    in_split = reader.named_split in ("train", "val") or any(map(split_in, reader.home[-1:]))
    return len(set(labels)) == 1 and not in_split


def _check_options(
    found: list[tuple[TableReader, Columns, list[int]]], locator: Locator, request: Request
) -> None:
    where = f"a column of a table that names the images in {request.data}"
    if request.labels and not request.labels_on_paths and not any(labels for _, _, labels in found):
        raise InputError(f"--labels {request.labels} is not folders, subfolders or filenames, nor {where}.")
    if request.split_column not in (None, "none") and all(columns.split is None for _, columns, _ in found):
        raise InputError(f"--split-column {request.split_column} is not {where}.")
    if request.group not in (None, "none") and all(columns.group([]) is None for _, columns, _ in found):
        raise InputError(f"--group {request.group} is not {where}.")
    is_column = any(columns.named(request.images) is not None for _, columns, _ in found)
    if request.images and not is_column and locator.listing.folder_named(request.images) is None:
        raise InputError(f"--images {request.images} is neither a folder nor {where}.")
