"""From a table's cell to the file that it means."""

import filecmp
import re
import unicodedata
from collections.abc import Callable, Collection
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from orthokit.data.readers.files import File, Key, Listing, list_folder, split_in, stem

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class Locator:
    """Finds files, allowing for what Windows, spreadsheets and moving a folder do to their names.

    With a listing, only its images are found. Without one, a path may lead anywhere, and the root is
    walked only once a path leads nowhere.
    """

    def __init__(self, root: Path, listing: Listing | None = None, aside: Collection[File] = ()) -> None:
        self.root, self._given, self._aside = root, listing, aside
        self._contents: dict[Path, dict[str, list[str]]] = {}
        self._are_copies = cache(self._compare)

    @cached_property
    def listing(self) -> Listing:
        """The files below the root."""
        return self._given or list_folder(self.root)

    def find(self, cell: str, home: Key = (), *, loose: bool = False) -> list[File]:
        """Return the files that a cell of a table in ``home`` may mean.

        One of the two paths must be the end of the other. If ``loose``, the longest common end is enough.
        """
        if not cell or len(cell) > 1000 or "\0" in cell:
            return []
        cell = cell.replace("\\", "/")
        if self._given is None and (found := self._follow(Path(cell).parts)):
            return found
        found = self._search(cell, home, loose)
        return found or (self.uploaded(cell, home) if loose else [])

    def uploaded(self, cell: str, home: Key) -> list[File]:
        """Return the files that a cell means if a web tool quoted their name, or put a hash before it."""
        name = re.split(r"/|\?d=", unquote(cell))[-1].partition("?")[0]
        names = [other for other in (name, _UPLOAD_PREFIX.sub("", name)) if other != cell.rpartition("/")[2]]
        return next(filter(None, (self._search(other, home, loose=True) for other in names)), [])

    def narrow(self, files: list[File], home: Key, split: str | None) -> dict[str | None, list[File]]:
        """Choose among files of one name, for each label that names a folder of theirs. None is any other."""
        tests: tuple[Callable[[File], bool], ...] = (
            lambda file: file not in self._aside,
            lambda file: file[0][: len(home)] == home,
            lambda file: (split or "train") in map(split_in, file[0]),
        )
        for test in tests:
            if len(files) > 1:
                files = list(filter(test, files)) or files
        by_label: dict[str | None, list[File]] = {None: files}
        for file in files:
            for name in set(file[0]):
                by_label.setdefault(name, []).append(file)
        return {label: self._without_copies(found) for label, found in by_label.items()}

    def _without_copies(self, files: list[File]) -> list[File]:
        if len(files) < 2:
            return files
        keys = tuple(key for key, _ in files)
        is_moot = files[0] in self._aside or (len(set(keys)) == len(keys) and self._are_copies(keys))
        return files[:1] if is_moot else files

    def _compare(self, keys: tuple[Key, ...]) -> bool:
        """Return whether folders have the same names, and the same bytes in a few of their files."""
        names, *others = (self.listing.images[key] for key in keys)
        samples = ([self.listing.path((key, name)) for key in keys] for name in names[:: len(names) // 8 + 1])
        try:
            return all(other == names for other in others) and all(
                first.stat().st_size and filecmp.cmp(first, other, shallow=False)
                for first, *rest in samples
                for other in rest
            )
        except OSError:
            return False

    def _follow(self, parts: Key) -> list[File]:
        try:
            if not parts or self.root.joinpath(*parts).is_file():
                return [(parts[:-1], parts[-1])] if parts else []
            key: Key = ()
            for part in parts[:-1]:
                folder = self.root.joinpath(*key)
                names = [part] if (folder / part).is_dir() else self._names(folder).get(_folded(part), [])
                if len(names) != 1:
                    return []
                key = (*key, names[0])
            folder = self.root.joinpath(*key)
            names = self._names(folder).get(_folded(parts[-1]), [])
            return [(key, name) for name in names if (folder / name).is_file()]
        except OSError:  # Such as a note that is too long to be a name.
            return []

    def _names(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._contents:
            self._contents[folder] = _by_spelling(sorted(child.name for child in folder.iterdir()))
        return self._contents[folder]

    @cached_property
    def _folders_with(self) -> dict[str, dict[Key, list[str]]]:
        index: dict[str, dict[Key, list[str]]] = {}
        for key, names in self.listing.images.items():
            for spelling, found in _by_spelling(names).items():
                index.setdefault(spelling, {})[key] = found
        return index

    @cached_property
    def _ending_with(self) -> dict[Key, set[Key]]:
        index: dict[Key, set[Key]] = {}
        for key in self.listing.images:
            for start in range(len(key)):
                index.setdefault(tuple(map(_folded, key[start:])), set()).add(key)
        return index

    def _search(self, cell: str, home: Key, loose: bool) -> list[File]:
        *above, name = [part for part in cell.split("/") if part not in ("", ".", "..")] or [""]
        if not (holders := self._folders_with.get(_folded(name))):
            return []
        keys: Collection[Key] = ()
        if (beside := (*home, *above)) in holders and (beside, holders[beside][0]) not in self._aside:
            keys = [beside]
        tail = tuple(map(_folded, above))
        for start in range(len(tail)):
            if not keys:
                ending = holders.keys() & self._ending_with.get(tail[start:], set())
                keys = sorted(key for key in ending if loose or not start or len(key) == len(tail) - start)
        if not keys and (loose or not tail):
            keys = holders
        return [(key, found) for key in keys for found in ([name] if name in holders[key] else holders[key])]


def _by_spelling(names: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        for spelling in {_folded(name), _folded(stem(name))}:
            found.setdefault(spelling, []).append(name)
    return found


def _folded(name: str) -> str:
    """Windows ignores case, macOS splits accents, and a spreadsheet turns 001 into 1."""
    return (name.lstrip("0") or "0") if name.isdigit() else unicodedata.normalize("NFC", name).casefold()
