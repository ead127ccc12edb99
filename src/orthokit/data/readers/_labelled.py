"""The one step from a listing to labelled images."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from orthokit._core.errors import InputError, some
from orthokit.data.readers._doubts import read_or_offer
from orthokit.data.readers._entries import (
    Entries,
    check_one_fold,
    from_paths,
    from_tables,
    only_repeat_folders,
)
from orthokit.data.readers._source import Filed, Source, source_of_files
from orthokit.data.readers.files import (
    Doubt,
    File,
    Key,
    Layout,
    Listing,
    Request,
    archive_stem,
    class_in_name,
    doubtful_classes,
    files_of,
    is_archive,
    list_download,
    read_layout,
    relative,
    splits_on_paths,
)
from orthokit.data.readers.tables import Locator, Table, find_tables, is_table, is_workbook, read_table


def read_download(path: Path, request: Request) -> Source:
    """Read a folder or an archive."""
    listing = list_download(path)
    if not listing.images:
        raise _no_classes(listing, request)
    return read_or_offer(partial(_read_listing, path, listing), request)


def _read_listing(path: Path, listing: Listing, request: Request) -> Source:
    excluded, masks = listing.excluded(request), listing.masks()
    aside = excluded | masks
    entries = _entries(listing, aside, _tables(listing, aside, request), request)
    used = {file for _, file in entries.labels}
    unused = [file for file in files_of(listing.images) if file not in used and file not in aside]
    if count := len(masks - excluded):
        entries.notes.append(f"masks left out: {count:,}")
    if excluded:
        entries.notes.append(f"images excluded: {len(excluded):,}")
    if unused:
        entries.notes.append(f"other images left out: {len(unused):,}, in {some(_folders_of(unused, used))}")
    others = set(files_of(listing.others)) - {table.file for table in entries.tables}
    source = _source(path, listing, entries, [*unused, *sorted(masks - excluded), *sorted(others)])
    return source if path.is_dir() else dataclasses.replace(source, name=archive_stem(path.name))


def _folders_of(unused: list[File], used: set[File]) -> Iterable[str]:
    """Return the highest folders that hold some unused images and no used ones, or else their own."""
    mixed = {key[:end] for key in {key for key, _ in used} for end in range(len(key) + 1)}
    keys = dict.fromkeys(key for key, _ in unused)
    highest = (next((key[:end] for end in range(len(key)) if key[:end] not in mixed), key) for key in keys)
    return dict.fromkeys("/".join(key or (".",)) + "/" for key in highest)


def _tables(listing: Listing, aside: set[File], request: Request) -> list[Table]:
    """If a table is in doubt and the paths have classes too, those are a way round it."""
    try:
        tables = find_tables(Locator(listing.root, listing, aside), request, aside)
    except Doubt as doubt:
        with suppress(InputError):
            if (layout := read_layout(listing, aside, request)).labels and not request.labels:
                doubt.ways_round = {f"By {layout.origin}": {"labels": layout.option}, **doubt.ways_round}
        raise
    check_one_fold(tables, request)
    return tables


def _entries(listing: Listing, aside: set[File], tables: list[Table], request: Request) -> Entries:
    labelling = [table for table in tables if table.origin]
    try:
        layout = read_layout(listing, aside, request)
    except InputError as error:
        if not labelling:
            error.args = (f"{error}{_workbook_hint(listing)}",)
            raise
        layout = Layout(splits=splits_on_paths({row.file[0] for table in labelling for row in table.rows}))
    if labelling and not only_repeat_folders(labelling, layout, request):
        entries = from_tables(tables, layout, request)
    else:
        entries = from_paths(layout, tables, request)
        if not (tables or request.labels) and (workbooks := _workbooks(listing)):
            entries.notes.append(f"not read unless saved as CSV: {workbooks}")
    splits = {split for split, _ in entries.labels}
    if not splits or ("train" in layout.splits.values() and "train" not in splits):
        raise _no_classes(listing, request)
    return entries


def read_listed(path: Path, request: Request) -> Source:
    """Read the images that one table lists. Paths are relative to it, or to the folder ``images``."""
    return read_or_offer(partial(_read_listed, path), request)


def _read_listed(path: Path, request: Request) -> Source:
    places = [Path(request.images).expanduser(), path.parent / request.images] if request.images else []
    root = next((place for place in places if place.is_dir()), None)
    if root:  # It names a folder, and so no column.
        request = dataclasses.replace(request, images=str(root.absolute()))
    listing = Listing(root or path.parent)
    table = read_table(path, Locator(listing.root), request)
    rows = [row for row in table.rows if not request.excludes(row.file)]
    if request.exclude and len(rows) == len(table.rows):
        raise InputError(f"--exclude {request.exclude} matches nothing in {path}.")
    notes = [f"rows excluded: {len(table.rows) - len(rows):,}"] if request.exclude else []
    if request.labels_on_paths:
        table.origin = f"the {request.labels}"
        rows = [row._replace(label=_label_on_path(row.file, request)) for row in rows]
    table.rows = rows
    files = sorted({row.file for row in rows})
    for key, name in files:
        listing.images.setdefault(key, []).append(name)
    is_class = any(row.label == "train" and "train" in row.file[0] for row in rows)
    splits = {} if request.split_column or is_class else splits_on_paths(listing.images)
    entries = from_tables([table], Layout(splits=splits), request)
    if not entries.labels:
        raise InputError(f"{path} lists no images with a label.")
    if masks := listing.masks():
        notes.append(f"files named as masks, and used since the table lists them: {len(masks):,}")
    if skipped := sorted(set(files) - {file for _, file in entries.labels}):
        notes.append(f"rows with no label left out: {len(skipped):,}")
    entries.notes += notes
    return _source(path, listing, entries, skipped)


def _label_on_path(file: File, request: Request) -> str | None:
    key, name = file
    if request.labels == "filenames":
        return class_in_name(name)
    return key[-1] if key else None


def _source(place: Path, listing: Listing, entries: Entries, skipped: Iterable[File]) -> Source:
    names: defaultdict[tuple[str, str, Key], list[str]] = defaultdict(list)
    for (split, (key, name)), label in entries.labels.items():
        names[split, label, key].append(name)
    files: dict[str, Filed] = {"train": {}, "val": {}, "test": {}}
    for (split, label, key), found in names.items():
        files[split].setdefault((label, listing.folder(key)), []).extend(found)
    files = {split: pairs for split, pairs in files.items() if pairs}
    notes = entries.notes
    if list(files) != ["train"]:
        notes.insert(1, f"given splits: {', '.join(files)}")
    notes[2:2] = dict.fromkeys(note for table in entries.tables for note in table.notes)
    groups = None
    if named := {row.file: row.group for table in entries.tables for row in table.rows if row.group}:
        # An image with no group is alone in one.
        groups = {listing.path(file): named.get(file) or relative(file) for _, file in entries.labels}
        pairs = {(label, named.get(file) or file) for (_, file), label in entries.labels.items()}
        if len(pairs) == len({label for label, _ in pairs}):
            notes.append("the groups are not used, as each class lies within one")
            groups = None
        elif alone := sum(file not in named for _, file in entries.labels):
            notes.append(f"images with no group, which may go to any split: {alone:,}")
    column = next((table.group_column for table in entries.tables if groups and table.group_column), "")
    source = source_of_files(place, files, list(map(listing.path, skipped)), groups)
    reading = "; ".join(notes + doubtful_classes(source.classes))
    return dataclasses.replace(source, reading=reading, group_column=column)


def _no_classes(listing: Listing, request: Request) -> InputError:
    listing.check_formats()
    others = [relative(file) for file in files_of(listing.others) if is_archive(file[1]) or is_table(file[1])]
    hint = f" If the data is in {some(others)}, give that file's path." if others else ""
    return InputError(
        f"{request.data} has no class folders with images in them, no table of their labels, and no classes "
        "in their names. Put each class in its own folder, as in cat/1.jpg, or give a table of paths and "
        "labels. --labels folders or --labels filenames takes those names as they are."
        f"{hint}{_workbook_hint(listing)}"
    )


def _workbooks(listing: Listing) -> str:
    return some(relative(file) for file in files_of(listing.others) if is_workbook(file[1]))


def _workbook_hint(listing: Listing) -> str:
    names = _workbooks(listing)
    return names and f' Workbooks are not read: if the labels are in {names}, save it there as "CSV UTF-8".'
