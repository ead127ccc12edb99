"""What the name of a file, a folder, a column or a class says."""

import functools
import re
import unicodedata
from collections.abc import Collection

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".tif", ".tiff", ".bmp"),
    *(".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif", ".hif"),
)
_SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
    **dict.fromkeys(
        ("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled"), "unlabelled"
    ),
}
_CONTAINERS = {
    *("image", "images", "img", "imgs", "photos", "pictures", "jpg", "jpeg", "png", "files"),
    *("data", "dataset", "datasets", "set", "split", "all", "raw", "batch", "shard", "chunk", "fold"),
}
_RUN_TOGETHER = re.compile(r"(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|[xy](?=train|val|test))(.*)")
_CAMERAS = {"dsc", "dscn", "dscf", "pxl", "gopr", "dji", "photo", "pic", "frame", "screenshot", "scan", "p"}
_MISSING = {"n/a", "nan", "null", "<na>", "\\n", "unlabeled", "unlabelled"}
_SPREADSHEET_ERROR = re.compile(r"#(n/a|na|(ref|value|num|null|div/0|spill|calc|error)!|name\?)")
_PERHAPS_MISSING = {"na", "none", "?", "-", "--", "-1", "missing", "undefined", "n.a."}
_ONE_TEXT = re.compile(r"[\d\W_]*([^\W\d_](?:\D*[^\W\d_])?)[\d\W_]*")
_EXPORT_TAG = re.compile(r"_[a-zA-Z]+\.rf\.\w+$")


def is_image_name(name: str) -> bool:
    """Return whether a file's name marks it as an image."""
    return name.lower().endswith(_SUFFIXES)


def stem(name: str) -> str:
    """Return an image's name without its suffix."""
    return name.rpartition(".")[0] if is_image_name(name) else name


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """Return a name's words in lower case, without numbers.

    >>> words("seg_train2"), words("TestImages"), words("trainset")
    (('seg', 'train'), ('test', 'images'), ('train', 'set'))
    """
    found: list[str] = []
    for word in re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()):
        pair = None if word in _SPLITS else _RUN_TOGETHER.fullmatch(word)
        found += pair.groups() if pair and (pair[2] in _CONTAINERS or pair[2] in _SPLITS) else [word]
    return tuple(found)


def split_in(name: str) -> str | None:
    """Return the split that a name mentions: ``train``, ``val``, ``test`` or ``unlabelled``."""
    found = {_SPLITS[word] for word in words(name) if word in _SPLITS}
    if "unlabelled" in found:
        return "unlabelled"
    if found == {"train", "val"}:
        return "train"
    return found.pop() if len(found) == 1 else None


def other_words(name: str) -> tuple[str, ...]:
    """Return the words that name neither a split nor a mere container."""
    return tuple(word for word in words(name) if word not in _SPLITS and word not in _CONTAINERS)


def plain_split(name: str) -> str | None:
    """Return the split of a name that can mean little else: ``test_images``, but not ``test tube``."""
    return None if other_words(name) else split_in(name)


def is_container(name: str) -> bool:
    """Return whether a name, such as ``Images`` or ``batch_2``, says nothing of what the pictures show."""
    return bool(words(name)) and all(word in _CONTAINERS for word in words(name))


def class_in_name(name: str, *, strict: bool = False) -> str | None:
    """Return the first text in a file's name. If ``strict``, the name must be that text and a number.

    >>> class_in_name("pitted_surface_12.jpg"), class_in_name("3fa85f.jpg", strict=True)
    ('pitted_surface', None)
    """
    name = _EXPORT_TAG.sub("", unicodedata.normalize("NFC", stem(name)))
    found = _ONE_TEXT.fullmatch(name) if strict else _ONE_TEXT.match(name)
    if not found or (strict and (found[1] == name or _is_counter(found[1]))):
        return None
    return found[1]


@functools.lru_cache(4096)
def _is_counter(text: str) -> bool:
    """Cameras and scripts put such words before a running number."""
    return all(word in _CAMERAS or word in _CONTAINERS for word in words(text))


@functools.lru_cache(4096)
def is_missing(label: str) -> bool:
    """Return whether a label is what a program writes where there is none."""
    return label.casefold() in _MISSING or _SPREADSHEET_ERROR.fullmatch(label.casefold()) is not None


def doubtful_classes(classes: Collection[str]) -> list[str]:
    """Return a note on each class whose name could also mean a split, no label, or another class."""
    known = set(classes)
    alike: dict[str, list[str]] = {}
    for name in classes:
        alike.setdefault(plain_label(name), []).append(repr(name))
    notes = [f"{' and '.join(names)} are taken as different classes" for names in alike.values() if names[1:]]
    joined = [
        name for name in classes if len(parts := re.split(r"[ ,;|]+", name)) > 1 and known >= set(parts)
    ]
    notes[3:] = [f"{name!r} is taken as one class, and not as several labels" for name in joined[:1]]
    return notes + [
        f"{name!r} is taken as a class"
        for name in classes
        if name.casefold() in _PERHAPS_MISSING or is_missing(name) or plain_split(name)
    ]


@functools.lru_cache(4096)
def plain_label(label: str) -> str:
    """Return what two labels share if they differ by a slip of typing. A and a may well be two classes."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
    return plain if len(plain) > 1 else label
