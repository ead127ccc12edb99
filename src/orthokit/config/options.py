"""The settings of a training run: the command's flags, a config file's keys and ``train``'s keywords."""

import dataclasses
import difflib
import math
import numbers
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Parameter

from orthokit._core.errors import InputError
from orthokit._core.limits import LARGEST_SIDE, MOST_CONFIG_BYTES
from orthokit._core.registry import HEADS, INITIALISERS, PENALTIES

LOCAL = (
    "out",
    "overwrite",
    "resume",
    "save_every",
    "report",
    "device",
    "graph",
    "compile",
    "progress",
    "labels",
    "images",
    "split_column",
    "group",
    "exclude",
)
"""The options that say where and how a run is carried out, and not what it learns."""
_ALIASES = {"lr": "rate"}

_WHOLE = {
    **dict.fromkeys(("shift", "cutout"), range(LARGEST_SIDE + 1)),
    **dict.fromkeys(("members", "stages"), range(1, 65)),
    "epochs": range(10**6 + 1),
    "seed": range(2**63),
    "code_length": range(1, 2**20 + 1),
    "batch_size": range(2, 2**63),
    "size": range(4, LARGEST_SIDE + 1),
}
_REAL: dict[str, tuple[str, Callable[[float], bool]]] = {
    **dict.fromkeys(("rate", "sharpness", "certify"), ("a positive number", lambda x: x > 0)),
    **dict.fromkeys(("beta", "label_smoothing"), ("from 0 to 1", lambda x: 0 <= x <= 1)),
    **dict.fromkeys(("momentum", "validation"), ("from 0 to below 1", lambda x: 0 <= x < 1)),
    **dict.fromkeys(
        ("strength", "weight_decay", "save_every"), ("zero or a positive number", lambda x: x >= 0)
    ),
    "share": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "width": ("above 0 and at most 16", lambda x: 0 < x <= 16),
}
PENALTY_SETTINGS = ("strength", "squared", "layers")
STEP_SETTINGS = (
    *("optimizer", "batch_size", "rate", "schedule", "momentum", "weight_decay", "keep", "label_smoothing"),
    *("shift", "cutout", "augment", "transform", "penalty", *PENALTY_SETTINGS, "beta"),
)
"""The options that only training steps read."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a folder or a table that could be read in several ways."""

    labels: str | None = None
    """Where the classes are: folders, subfolders, filenames, or a table's column, by title or number."""
    images: str | None = None
    """The folder that holds a table's images, or the title or number of the column that names them."""
    split_column: str | None = None
    """The title or number of the table's column that gives each row's split, or none."""
    exclude: str | None = None
    """Files or folders to leave out, as patterns with commas between them."""
    group: str | None = None
    """The title or number of the table's column whose equal values, such as a patient's id, must stay in one
    split, or none."""


@dataclass(frozen=True, kw_only=True)
class Options(Reading):
    """How to train. What is left unset is derived from the data."""

    out: Path | None = None
    """The run folder. By default, a new one under runs/."""
    overwrite: bool = False
    """Replace the run in --out, once the new one has finished."""
    resume: bool = False
    """Continue the run in --out from its last saved state, with the options that it started with."""
    save_every: float = 15.0
    """Seconds between saves of that state."""
    report: bool = True
    """Write report.html."""

    validation: float | None = None
    """The fraction of the training images to hold out for validation, if the data has no such split."""
    share: float = 1.0
    """Train on only this fraction of each class's training images."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, instead of stopping."""

    model: str = "auto"
    """swift, compact, ocl, cifar-resnet18, a timm or torchvision name, or file.py:function for your own. auto
    is a pretrained DINOv2 for photos, and otherwise swift."""
    pretrained: bool | None = None
    """Start a named model from its published weights, as is the default. For your own network, whether its
    weights are trained ones; by default that is read from them."""
    stages: int | None = None
    """Give the head the features of this many of the last stages of DINOv2 or a timm model."""
    width: float | None = None
    """Multiplies the channels of swift, compact, ocl and cifar-resnet18."""
    size: int | None = None
    """The side of the model's square input, in pixels."""

    certify: Annotated[float | str | None, Parameter(converter=lambda _, tokens: tokens[0].value)] = None
    """Train a network that proves, for each image, that no small change alters its label. This is the L2
    length of the changes to aim for, in pixels from 0 to 1, such as 0.5 or 36/255."""

    head: Literal["auto", *HEADS] = "auto"  # type: ignore[valid-type]
    """The classifier. auto is code for swift on up to 100 classes, and otherwise linear.
    ocl is the code head exactly as published, for --model ocl."""
    codes: str = "auto"
    """The code head's family, such as hadamard, kasami or gold."""
    code_length: int | None = None
    """The length of each class's code."""
    sharpness: float | None = None
    """How confident the code head is of a perfect latent."""
    beta: float | None = None
    """The fraction of the code head's loss that is the distance to the true code."""
    members: int = 1
    """Train this many networks, each on its slice of the code, and join them."""

    penalty: Literal["auto", "none", *PENALTIES] = "auto"  # type: ignore[valid-type]
    """The orthogonality penalty. auto is conv for swift on under 1,000 images, and otherwise none."""
    strength: float | None = None
    """The penalty's weight in the loss."""
    squared: bool = True
    """Penalise each layer's squared distance from orthogonal, and not the distance itself."""
    layers: str = "auto"
    """The layers to penalise: auto, all, or name patterns with commas between them."""

    init: Literal["auto", "default", *INITIALISERS] = "auto"  # type: ignore[valid-type]
    """The starting weights. auto is data, which on a pretrained model fits the head alone. default keeps
    those that the network was built with."""

    optimizer: Literal["auto", "muon", "adam", "sgd"] = "auto"
    """auto is Adam for a pretrained model, and otherwise Muon."""
    epochs: int | None = None
    """Passes over the training images."""
    batch_size: int | None = None
    """Images in a step, over all processes."""
    rate: Annotated[float | None, Parameter(alias="--lr")] = None
    """The peak learning rate."""
    schedule: Literal["linear", "constant", "steps"] = "linear"
    """linear rises briefly and falls to zero. steps divides it by 5 after 30, 60 and 80% of the run."""
    momentum: float | None = None
    """The optimiser's momentum."""
    weight_decay: float | None = None
    """The decay of weight matrices and kernels."""
    keep: Literal["auto", "best", "last"] = "auto"
    """Which epoch to keep. auto is the last, unless validation shows an earlier one to be clearly better."""
    label_smoothing: float | None = None
    """The fraction of each label that is spread over all classes."""
    balance: bool = False
    """Adjust the loss so that rare classes count as much as common ones."""

    shift: int | None = None
    """Move each training image by up to this many pixels."""
    flip: bool | None = None
    """Mirror training images. On for fashion-mnist and CIFAR, and off for your own data."""
    cutout: int | None = None
    """Blank a square of this side in each training image."""
    augment: Literal["photo"] | None = None
    """photo adds random crops, small turns, and changes of brightness, contrast and saturation."""
    transform: str | None = None
    """file.py:function, which maps each training batch, (N, C, H, W) floats from 0 to 1, to another."""
    tta: bool = False
    """Test and predict with the mean over three shifts of each image, and with --flip their mirror images."""

    seed: int = 0
    """Decides the starting weights, the order of images and their augmentation."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is bfloat16 where the hardware is fast at it."""
    graph: bool = True
    """On one GPU, replay the step from a CUDA graph."""
    compile: bool = False
    """Compile the model first. That takes up to a minute, so it pays in long runs."""
    progress: bool = True
    """Show a summary and progress on standard error."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if type(value).__module__ == "numpy":  # Options are saved as plain values.
                object.__setattr__(self, field.name, value := value.item())
            if field.name == "certify":
                object.__setattr__(self, field.name, value := _fraction(value))
            if (value is not None or field.default is not None) and (need := _unmet(field, value)):
                raise InputError(f"{flag(field.name)} must be {need}, not {value!r}.")
        if self.resume and self.out is None:
            raise InputError("--resume needs --out, the folder of the run to continue.")
        for name in self.changed().keys() & PENALTY_SETTINGS if self.penalty == "none" else ():
            raise InputError(f"{flag(name)} needs a penalty, such as --penalty conv.")

    def changed(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Options, name)}

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """Build options. ``config`` names a TOML file of further ones, over which the keywords win."""
        return cls(**given_options(keywords))

    def reading(self) -> dict[str, Any]:
        """Return the options that say how to read the data."""
        return {name: getattr(self, name) for name in vars(Reading())}


def given_options(keywords: dict[str, Any], others: Sequence[str] = ()) -> dict[str, Any]:
    """Return the options that keywords and their ``config`` file give. ``others`` are the caller's own."""
    keywords = dict(keywords)
    config = keywords.pop("config", None)
    return (read_config(config) if config else {}) | _canonical(keywords, "", ("config", *others))


def read_config(path: str | PathLike[str]) -> dict[str, Any]:
    """Return the options in a TOML file. Names may have ``-`` for ``_``, and may stand under ``[train]``."""
    path = Path(path).expanduser()
    if not path.is_file() or path.stat().st_size > MOST_CONFIG_BYTES:
        raise InputError(f"--config {path} must be a TOML file of at most {MOST_CONFIG_BYTES >> 20} MiB.")
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    pairs = [*(table.pop("train").items() if isinstance(table.get("train"), dict) else ()), *table.items()]
    options = {name.replace("-", "_"): value for name, value in pairs}
    if len(options) < len(pairs):
        raise InputError(f"{path} sets an option twice. Keep one of them.")
    options = _canonical(options, f" in {path}")
    for field in dataclasses.fields(Options):
        if field.name in options and (need := _unmet(field, options[field.name])):
            raise InputError(f"{field.name} in {path} must be {need}, not {options[field.name]!r}.")
    return options


def flag(name: str) -> str:
    """Return an option's name on the command line."""
    return "--" + name.replace("_", "-")


def _canonical(options: dict[str, Any], where: str, others: Sequence[str] = ()) -> dict[str, Any]:
    """Return the options under their fields' names, or suggest the nearest name for a wrong one."""
    known = [*(field.name for field in dataclasses.fields(Options)), *_ALIASES]
    for name in options.keys() - known:
        words = [word for word in name.lower().split("_") if word in known]  # As in learning_rate.
        close = difflib.get_close_matches(name.lower(), [*known, *others]) or words or known
        raise InputError(f"There is no option {name!r}{where}. Try {', '.join(close)}.")
    for alias in options.keys() & _ALIASES:
        if options.get(_ALIASES[alias]) is not None:
            raise InputError(f"{alias} and {_ALIASES[alias]}{where} are one option. Keep one of them.")
    aliased = {_ALIASES[name]: value for name, value in options.items() if name in _ALIASES}
    radius = {"certify": _fraction(options["certify"])} if "certify" in options else {}
    return {name: value for name, value in options.items() if name not in _ALIASES} | aliased | radius


def _fraction(value: Any) -> Any:
    """Return text such as ``36/255`` as a number. Anything else is left for the check of its type."""
    with suppress(ValueError, ZeroDivisionError):
        if isinstance(value, str):
            numerator, slash, denominator = value.partition("/")
            return float(numerator) / float(denominator if slash else 1)
    return value


def _unmet(field: dataclasses.Field[Any], value: Any) -> str | None:
    """Return what the value should be, if it is not."""
    number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if literal := next(
        (one for one in (field.type, *get_args(field.type)) if get_origin(one) is Literal), None
    ):
        need, met = f"one of {', '.join(get_args(literal))}", value in get_args(literal)
    elif span := _WHOLE.get(field.name):
        need = f"a whole number from {span.start} " + (f"to {span[-1]:,}" if span.stop < 2**63 else "up")
        met = number and isinstance(value, int) and value in span
    elif field.name in _REAL:
        need, test = _REAL[field.name]
        met = number and test(value)
    elif bool in (field.type, *get_args(field.type)):
        need, met = "true or false", value in (True, False)
    else:
        need, met = "text", isinstance(value, str | PathLike)
    return None if met else need
