"""What a folder is taken for, by its name and by what it holds."""

from collections import Counter
from collections.abc import Collection, Iterable

from orthokit.data.readers.files._listing import Tree, files_of
from orthokit.data.readers.files._names import (
    class_in_name,
    is_container,
    is_missing,
    other_words,
    plain_split,
    split_in,
    stem,
    words,
)
from orthokit.data.readers.files._request import File, Key

MOST = 0.9  # A folder with this fraction of the images is the data, and the rest are illustrations.
_NEVER_CLASSES = {"images", "imgs", "dataset", "batch", "shard", "chunk", "fold"}


class Folder:
    """A folder that has images at some depth."""

    def __init__(self, key: Key, tree: Tree) -> None:
        self.key, self.tree, self.count = key, tree, sum(map(len, tree.values()))
        self.name, self.shown = key[-1] if key else "", "/".join(key) + "/"
        below: dict[str, Tree] = {}
        for folder, names in tree.items():
            if folder != key:
                below.setdefault(folder[len(key)], {})[folder] = names
        self.children = {name: Folder((*key, name), part) for name, part in below.items()}


def splits_on_paths(keys: Iterable[Key]) -> dict[Key, str]:
    """Return each folder's split, if the paths part at split folders."""
    folder = Folder((), {key: [] for key in keys})
    while len(folder.children) == 1:
        [folder] = folder.children.values()
    splits = split_folders(folder)
    if "train" not in splits.values() or len(splits) < len(folder.children):
        return {}
    return {key: split for child, split in splits.items() if split != "unlabelled" for key in child.tree}


def split_folders(folder: Folder) -> dict[Folder, str]:
    """Return the children that are splits, if any. Classes may be called "train" or "test tube" too."""
    found = {child: split for name, child in folder.children.items() if (split := split_in(name))}
    by_rest: dict[Key, set[str]] = {}
    for child, split in found.items():
        by_rest.setdefault(other_words(child.name), set()).add(split)
    plain = [child for child, split in found.items() if plain_split(child.name) and split != "unlabelled"]
    containers = [child for name, child in folder.children.items() if is_container(name)]
    if found and "train" not in found.values() and len(containers) == 1:  # images/ beside val_images/
        return {containers[0]: "train"} | found if plain else {}
    paired = any(len(splits) > 1 for splits in by_rest.values())
    alone = len(found) == len(folder.children) and (plain or len(set(found.values())) > 1)
    if "train" not in found.values() and len(found) < len(folder.children):
        return {}
    filled = any(child.children or classes_in_names(child.tree) for child in plain)
    return found if paired or alone or filled else {}


def classes_in_names(tree: Tree, known: Collection[str] = ()) -> dict[File, str]:
    """Return the classes in names such as cat.12.jpg, if nearly all have one and they are not ids."""
    labels = {file: label for file in files_of(tree) if (label := class_in_name(file[1], strict=True))}
    counts = Counter(labels.values())
    shared = sum(count for label, count in counts.items() if (label in known if known else count > 2))
    splits = {split_in(label) for label in counts} - {None}
    enough = shared >= MOST * sum(map(len, tree.values())) and (known or len(counts) > 1)
    return labels if enough and len(splits) < 2 else {}


def all_hold_splits(folder: Folder) -> bool:
    """As in cat/train, cat/test, dog/train and dog/test."""
    children = folder.children.values()
    splits = {plain_split(name) for child in children for name in child.children}
    return {"train"} < splits <= {"train", "val", "test"} and all(child.children for child in children)


def are_unlabelled(names: Collection[str], known: Collection[str]) -> bool:
    """Return whether the folders in a split only hold its images, as in test/unknown or test/batch1."""
    is_split = split_in if known else plain_split
    return (bool(known) or len(names) == 1) and all(
        name not in known and (is_container(name) or is_split(name) or name.casefold() == "unknown")
        for name in names
    )


def are_parallel(folders: list[Folder]) -> bool:
    """As in colour/cat, colour/dog, grey/cat and grey/dog: most of the innermost names are in each."""
    innermost = [{key[-1] for key in folder.tree if key != folder.key} for folder in folders]
    shared = set.intersection(*innermost)
    return len(shared) > 1 and 2 * len(shared) >= len(set.union(*innermost))


def is_no_class(child: Folder, parent: Folder) -> bool:
    """Return whether a folder among classes looks like masks, a split, a wrapper or a missing label."""
    name = child.name
    if name.casefold() in ("mask", "masks") and sum("mask" in n.casefold() for n in parent.children) == 1:
        stems = {stem(file) for key, file in files_of(parent.tree) if key not in child.tree}
        return all(stem(file) in stems for _, file in files_of(child.tree))
    if len(split_folders(child)) > 1:
        return True
    siblings = (other for other in parent.children.values() if other is not child)
    if child.count >= MOST * parent.count and child.key not in child.tree:  # As src/ is beside docs/.
        return any(other.children.keys() != child.children.keys() for other in siblings)
    if not _NEVER_CLASSES.isdisjoint(words(name)) and any(words(o.name) == words(name) for o in siblings):
        return True  # As in skin_images_part_1 and skin_images_part_2.
    if is_container(name):
        return bool(child.children) or not _NEVER_CLASSES.isdisjoint(words(name))
    is_word = name.casefold() in ("train", "valid") and not child.children
    return is_missing(name) or (plain_split(name) is not None and not is_word)
