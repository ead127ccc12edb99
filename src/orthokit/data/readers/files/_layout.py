"""Classes and splits from the names of folders and files."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from orthokit._core.errors import some
from orthokit.data.readers.files._folders import (
    MOST,
    Folder,
    all_hold_splits,
    are_parallel,
    are_unlabelled,
    classes_in_names,
    is_no_class,
    split_folders,
)
from orthokit.data.readers.files._listing import Listing, files_of
from orthokit.data.readers.files._names import (
    class_in_name,
    is_container,
    plain_split,
    split_in,
)
from orthokit.data.readers.files._request import Doubt, File, Key, Request


@dataclass
class Layout:
    """What the paths say. An image that is not in ``labels`` has no class."""

    labels: dict[File, str] = field(default_factory=dict)
    splits: dict[Key, str] = field(default_factory=dict)
    origin: str = ""
    """Where the classes were found, for the summary."""
    by_folders: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def option(self) -> str:
        """The value of ``labels`` that asks for these classes."""
        return "folders" if self.by_folders else "filenames"


def read_layout(listing: Listing, aside: Collection[File], request: Request) -> Layout:
    """Read the paths of the images that are not set aside, or refuse if they have two readings."""
    tree = listing.images
    if aside:
        tree = {key: [name for name in names if (key, name) not in aside] for key, names in tree.items()}
    reader = _Reader(listing, request)
    reader.read(Folder((), {key: names for key, names in tree.items() if names}))
    return reader.layout


class _Reader:
    def __init__(self, listing: Listing, request: Request) -> None:
        self.listing, self.request, self.layout = listing, request, Layout()
        self.literal = request.labels_on_paths
        self.in_splits: Counter[str] = Counter()
        """How many splits have a folder of each name."""

    def read(self, folder: Folder) -> None:
        folder = self._unwrapped(folder)
        splits = split_folders(folder)
        if self.request.labels == "folders" and not any(child.children for child in splits):
            splits = {}
        if not splits:
            self._label(folder, ())
            return
        others = [child for child in folder.children.values() if child not in splits]
        if sum(child.count for child in others) > (1 - MOST) * folder.count:
            readings = {"Without them": self.request.without(child.shown for child in others)}
            if not any(child.children for child in splits):
                readings["Every folder is a class"] = {"labels": "folders"}
            for child in [child for child in others if child.children][:3]:
                readings[f"Only {child.shown}"] = {"images": f"./{child.shown}"}
            names = some(child.shown for child in others)
            raise Doubt(f"{self.request.data} mixes split folders with {names}.", readings)
        self._read_splits(splits)

    def _read_splits(self, splits: dict[Folder, str]) -> None:
        taken: dict[str, Folder] = {}
        known: set[str] = set()
        self.in_splits.update(name for child in splits for name in child.children)
        for child, split in sorted(splits.items(), key=lambda pair: pair[1] != "train"):
            if split == "unlabelled":
                continue
            self.layout.splits |= dict.fromkeys(child.tree, split)
            if not self._label(self._unwrapped(child, known, in_split=True), known):
                continue
            if (other := taken.setdefault(split, child)) is not child:
                pairs = ((other, child), (child, other))
                raise Doubt(
                    f"Both {other.shown} and {child.shown} could be the {split} split.",
                    {f"Use {one.shown}": self.request.without([rest.shown]) for one, rest in pairs},
                )
            known = known or set(self.layout.labels.values())

    def _unwrapped(self, folder: Folder, known: Collection[str] = (), *, in_split: bool = False) -> Folder:
        """Look through the folders that only wrap the data."""
        while True:
            folder = self._without_copy(folder)
            if not folder.children or any(name in known for name in folder.children):
                return folder
            main = max(folder.children.values(), key=lambda child: child.count)
            holds_splits = len(split_folders(main)) > 1
            if len(folder.children) == 1:
                is_split = plain_split(main.name) and not (in_split or holds_splits)
                wraps = main.children and not is_split and 2 * main.count > folder.count
            else:
                alike = all(split_folders(child) for child in folder.children.values())
                wraps = (
                    main.count >= MOST * folder.count
                    and (is_container(main.name) or holds_splits)
                    and not (self.request.labels == "folders" or alike or split_folders(folder))
                )
            if not wraps:
                return folder
            folder = main

    def _without_copy(self, folder: Folder) -> Folder:
        """An archive that was unpacked twice leaves the same tree inside itself."""
        names = folder.children.keys()
        copies = [c for c in folder.children.values() if len((c.children.keys() & names) - {c.name}) > 1]
        if len(copies) != 1:
            return folder
        [copy] = copies
        rest = Folder(folder.key, {key: found for key, found in folder.tree.items() if key not in copy.tree})
        if self._contents(copy) <= self._contents(rest):
            self.layout.notes.append(f"{copy.shown} is a second copy, and is not used")
            return rest
        raise Doubt(
            f"{copy.shown} in {self.request.data} has the same folders as those beside it, with other files.",
            {
                "The outer ones": self.request.without([copy.shown]),
                "The inner ones": {"images": f"./{copy.shown}"},
            },
        )

    def _contents(self, folder: Folder) -> set[tuple[Key, str, int]]:
        return {
            (key[len(folder.key) :], name, self.listing.path((key, name)).lstat().st_size)
            for key, name in files_of(folder.tree)
        }

    def _label(self, folder: Folder, known: Collection[str]) -> bool:
        """Give a class to the images of one split, and return whether any has one."""
        children, asked = folder.children, self.request.labels
        labels: dict[File, str] = {}
        if asked == "filenames":
            labels = {file: label for file in files_of(folder.tree) if (label := class_in_name(file[1]))}
            if known and not any(label in known for label in labels.values()):
                return False
        elif len(children) < 2 and not self.literal and not any(name in known for name in children):
            labels = classes_in_names(folder.tree, known)
        by_folders = not labels and asked != "filenames"
        if by_folders:
            if len(children) > 1 and not (known or self.literal):
                self._check_classes(folder)
            if not are_unlabelled(children, known):
                depth = -1 if asked == "subfolders" else len(folder.key)
                labels = {file: file[0][depth] for file in files_of(folder.tree) if file[0] != folder.key}
            self._splits_within_classes(folder)
            if asked == "subfolders" and not self.layout.splits:
                labels = self._splits_above_classes(labels)
        if labels and not self.layout.labels:
            top = folder if by_folders or len(children) != 1 else next(iter(children.values()))
            where = f" in {top.shown}" if top.key else ""
            self.layout.origin = f"the {'folders' if by_folders else 'file names'}{where}"
            self.layout.by_folders = by_folders
            is_nested = len(children) > 1 and all(len(child.children) > 1 for child in children.values())
            if is_nested and not (asked or all_hold_splits(folder)):
                self.layout.notes.append("for the folders within them, use --labels subfolders")
        self.layout.labels |= labels
        return bool(labels)

    def _splits_within_classes(self, folder: Folder) -> None:
        if not self.layout.splits and all_hold_splits(folder):
            for child in folder.children.values():
                for name, part in child.children.items():
                    self.layout.splits |= dict.fromkeys(part.tree, plain_split(name) or "train")

    def _splits_above_classes(self, labels: dict[File, str]) -> dict[File, str]:
        """Note the splits of several trees that are read as one, and return the labels within them."""
        keys = {key for key, _ in labels}
        found = {key: next(filter(None, map(split_in, reversed(key[:-1]))), None) for key in keys}
        if "train" not in found.values():
            return labels
        kept = {key: split or "train" for key, split in found.items() if split or not split_in(key[-1])}
        self.layout.splits |= {key: split for key, split in kept.items() if split != "unlabelled"}
        return {file: label for file, label in labels.items() if file[0] in self.layout.splits}

    def _check_classes(self, folder: Folder) -> None:
        """Refuse folders that may well be something other than classes."""
        children = list(folder.children.values())
        if all_hold_splits(folder):
            return
        # A class may be called "test", and then the other splits have it too.
        doubtful = [c for c in children if c.children or self.in_splits[c.name] < 2 or not split_in(c.name)]
        odd = (
            children
            if are_parallel(children)
            else [child for child in doubtful if is_no_class(child, folder)]
        )
        if not odd:
            return
        readings: dict[str, dict[str, str]] = {}
        if len(children) - len(odd) > 1:
            readings["Without them"] = self.request.without(child.shown for child in odd)
        if all(child.children for child in children):
            readings["The innermost folders are the classes"] = {"labels": "subfolders"}
        if len(odd) == len(children) and classes_in_names(folder.tree):
            readings["The classes are in the file names"] = {"labels": "filenames"}
        for child in [child for child in odd if len(child.tree) > 1 or classes_in_names(child.tree)][:3]:
            readings[f"Only {child.shown}"] = {"images": f"./{child.shown}"}
        readings["They are classes"] = {"labels": "folders"}
        names = some(child.shown for child in odd)
        raise Doubt(f"These folders of {self.request.data} may not be classes: {names}.", readings)
