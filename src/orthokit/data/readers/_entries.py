"""Each image's class and split: what its path says, joined with what tables say."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from orthokit._core.errors import InputError, some
from orthokit.data.readers._source import composed
from orthokit.data.readers.files import Doubt, File, Layout, Request, other_words, plain_label, split_in
from orthokit.data.readers.tables import Row, Table


@dataclass
class Entries:
    """The class of each image in each split. A table may put one file in two splits."""

    labels: dict[tuple[str, File], str]
    tables: list[Table]
    """Those that were used."""
    notes: list[str]


def check_one_fold(tables: list[Table], request: Request) -> None:
    """Refuse tables that split the same images in several ways, as train1, test1, train2 and test2 do."""
    by_name: dict[tuple[object, ...], list[Table]] = {}
    for table in tables:
        folder, name = table.file
        if split_in(name):
            by_name.setdefault((folder, *other_words(name), *re.findall(r"\d+", name)), []).append(table)
    folds = [fold for fold in by_name.values() if len({split_in(table.file[1]) for table in fold}) > 1]
    splits = [_listed_splits(fold) for fold in folds]
    if any(splits[0].get(file, split) != split for other in splits[1:] for file, split in other.items()):
        readings = {
            f"By {some(table.name for table in fold)}": request.without(
                table.name for other in folds if other is not fold for table in other
            )
            for fold in folds[:3]
        }
        raise Doubt(f"The tables in {request.data} split its images in {len(folds)} ways.", readings)


def only_repeat_folders(tables: list[Table], layout: Layout, request: Request) -> bool:
    """Return whether the tables only repeat or number the class folders. Refuse if the two compete."""
    folders = set(layout.labels.values()) if layout.by_folders and not request.labels else set()
    labels = {row.file: row.label for table in tables for row in table.rows if row.label}
    pairs = {(label, layout.labels[file]) for file, label in labels.items() if file in layout.labels}
    if len(folders) < 2 or not pairs:
        return False
    listed, filed = {label for label, _ in pairs}, {folder for _, folder in pairs}
    numbered = all(map(str.isdecimal, listed)) and len(pairs) == len(listed) == len(filed) > 1
    if all(label == composed(folder) for label, folder in pairs) or numbered:
        return labels.keys() <= layout.labels.keys()  # A split with no class folders needs the table.
    named = {row.file for table in tables for row in table.rows}
    splits = {layout.splits.get(key) for key, _ in named}
    unlisted = sum(file not in named and layout.splits.get(file[0]) in splits for file in layout.labels)
    if listed & folders or unlisted > len(named) / 10 or not all(table.certain for table in tables):
        raise Doubt(
            f"The folders of {request.data} ({some(sorted(folders))}) and {tables[0].origin} of "
            f"{tables[0].name} ({some(sorted(listed))}) give its images different classes.",
            {"By the table": {"labels": tables[0].option}, "By the folders": {"labels": "folders"}},
        )
    return False


def from_tables(tables: list[Table], layout: Layout, request: Request) -> Entries:
    """Take classes from tables, and from the paths only in a split that no table covers."""
    labelling = [table for table in tables if table.origin]
    unlabelled = _drop_minus_one(labelling, layout)
    first = _agreed(labelling, request)
    listed = _listed_splits(tables)
    labels = {
        (row.split or listed.get(row.file) or layout.splits.get(row.file[0], "train"), row.file): row.label
        for table in labelling
        for row in table.rows
        if row.label
    }
    notes = [f"classes from {labelling[0].origin} of {some(table.name for table in labelling)}"]
    notes += ["'-1' is taken as no label"] if unlabelled else []
    covered = {layout.splits.get(key, "train") for key, _ in first}
    rest = {
        (split, file): label
        for file, label in layout.labels.items()
        if (split := layout.splits.get(file[0], "train")) not in covered
    }
    if not set(labels.values()).isdisjoint(map(composed, set(rest.values()))):
        labels |= rest
        notes[0] += f", and from {layout.origin}"
    elif rest and "train" not in covered:
        raise Doubt(
            f"No class in {labelling[0].name} is among {layout.origin}.",
            {"Without the table": {"labels": layout.option}},
        )
    if len({split for split, _ in labels}) == 1 and not layout.splits and not labelling[0].has_splits:
        labels = {("train", file): label for (_, file), label in labels.items()}  # As in valid_photos.csv.
    used = [table for table in tables if table.origin or any(row.file in first for row in table.rows)]
    return _respelt(Entries(labels, used, notes), _whole_number)


def from_paths(layout: Layout, tables: list[Table], request: Request) -> Entries:
    """Take classes from the paths. Tables may still give splits and groups."""
    tables = [
        t for t in tables if any((row.group or row.split) and row.file in layout.labels for row in t.rows)
    ]
    listed = _listed_splits(tables)
    held = {file: split for file, split in listed.items() if split != "train"}
    labels = {
        (held.get(file) or layout.splits.get(file[0], "train"), file): label
        for file, label in layout.labels.items()
    }
    beside = f", with {some(table.name for table in tables)}" if tables else ""
    entries = Entries(labels, tables, [f"classes from {layout.origin}{beside}", *layout.notes])
    if len(held) < len(listed) and (
        count := sum(split == "train" and file not in listed for split, file in labels)
    ):
        entries.notes.append(f"images in no list, taken as training images: {count:,}")
    return entries if request.labels == "folders" else _respelt(entries, _folder_spelling)


def _drop_minus_one(tables: list[Table], layout: Layout) -> bool:
    """Hugging Face gives -1 to a whole split that has no labels. Among other labels, it is a class."""
    parts: dict[tuple[File, str | None], set[str]] = {}
    for table in tables:
        for row in table.rows:
            if row.label:
                parts.setdefault((table.file, row.split or layout.splits.get(row.file[0])), set()).add(
                    row.label
                )
    marked = [labels for labels in parts.values() if "-1" in labels]
    if not 0 < len(marked) < len(parts) or any(len(labels) > 1 for labels in marked):
        return False
    for table in tables:
        table.rows = [row._replace(label=None) if row.label == "-1" else row for row in table.rows]
    return True


def _listed_splits(tables: list[Table]) -> dict[File, str]:
    """A held-out split wins over train, as a list called trainval holds both."""
    listed: dict[File, str] = {}
    for row in (row for table in tables for row in table.rows):
        if row.split and listed.get(row.file, "train") == "train":
            listed[row.file] = row.split
    return listed


def _agreed(tables: list[Table], request: Request) -> dict[File, tuple[Table, Row]]:
    """Return each labelled file's first row, or refuse if two tables differ on it."""

    def refusal(one: Table, other: Table, problem: str) -> InputError:
        pairs = ((one, other), (other, one))
        return Doubt(problem, {f"By {a.name}": request.without([b.name]) for a, b in pairs})

    first: dict[File, tuple[Table, Row]] = {}
    for table in tables:
        for row in (row for row in table.rows if row.label):
            other, earlier = first.setdefault(row.file, (table, row))
            if other is table:
                continue
            both_split = table.has_splits and other.has_splits
            for a, b in [(earlier.label, row.label), *([(earlier.split, row.split)] if both_split else [])]:
                if a != b:
                    raise refusal(
                        other, table, f"{row.file[1]} is {a!r} in {other.name} and {b!r} in {table.name}."
                    )
    return first


def _whole_number(label: str) -> str:
    """A column of numbers with a gap in it comes back from pandas as 1.0."""
    whole = label.removesuffix(".0")
    return whole if whole.lstrip("-").isdecimal() else label


def _folder_spelling(name: str) -> str:
    """Case may be all that tells short names apart, as in the genotypes AA, Aa and aa."""
    return plain_label(_whole_number(name)) if len(name) > 2 else name


def _respelt(entries: Entries, key: Callable[[str], str]) -> Entries:
    """Give one name to a class that is spelt in two ways, and note it."""
    counts = Counter(entries.labels.values())
    names: dict[str, str] = {}
    renamed = {}
    for label in sorted(counts, key=lambda label: (label != key(label), -counts[label], label)):
        if composed(name := names.setdefault(key(label), label)) != composed(label):
            renamed[label] = name
    if renamed:
        entries.notes.append(f"taken as one class: {some(f'{b!r} and {a!r}' for a, b in renamed.items())}")
        entries.labels = {pair: renamed.get(label, label) for pair, label in entries.labels.items()}
    return entries
