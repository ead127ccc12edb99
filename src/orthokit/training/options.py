"""The settings of a training run. They are the command's flags and ``train``'s keywords."""

import dataclasses
import difflib
import math
import numbers
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from orthokit.errors import InputError

_AT_LEAST = {"epochs": 0, "batch_size": 2, "size": 4, "shift": 0, "members": 1, "code_length": 1, "seed": 0}
_POSITIVE = ("width", "rate", "sharpness")
_SHARES = ("beta", "label_smoothing")
_NOT_NEGATIVE = ("strength", "weight_decay")
_CODE_SETTINGS = ("codes", "code_length", "sharpness", "beta", "members")


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to train. What is left unset is derived from the data."""

    out: Path | None = None
    """The run folder. By default, a new one under runs/."""
    overwrite: bool = False
    """Replace the run in --out, once the new one has finished."""

    model: str = "auto"
    """compact, ocl, cifar-resnet18, or a timm or torchvision name. auto is a pretrained ResNet-18 for
    photos, and otherwise compact."""
    pretrained: bool = True
    """Start a timm or torchvision model from its published weights."""
    width: float = 1.0
    """Multiplies the channels of compact, ocl and cifar-resnet18."""
    size: int | None = None
    """The side of the model's square input, in pixels."""

    head: Literal["linear", "code", "ocl", "osl"] = "linear"
    """The classifier. ocl is the code head exactly as published, for --model ocl."""
    codes: str = "auto"
    """The code head's family, such as hadamard, kasami or gold."""
    code_length: int | None = None
    """The length of each class's code."""
    sharpness: float | None = None
    """How confident the code head is of a perfect latent."""
    beta: float | None = None
    """The share of the code head's loss that is the distance to the true code."""
    members: int = 1
    """Train this many networks, each on its slice of the code, and join them."""

    penalty: Literal["none", "conv", "kernel", "coherence", "srip", "spectral"] = "none"
    """The orthogonality penalty."""
    strength: float | None = None
    """The penalty's weight in the loss."""
    squared: bool = True
    """Penalise each layer's squared distance from orthogonal, and not the distance itself."""

    init: Literal["default", "data", "sup-walsh", "orthogonal", "lsuv"] = "data"
    """The starting weights. On a pretrained model, data fits the head alone."""

    optimizer: Literal["auto", "muon", "adam", "sgd"] = "auto"
    """auto is Adam for a pretrained model, and otherwise Muon."""
    epochs: int | None = None
    """Passes over the training images."""
    batch_size: int | None = None
    """Images in a step."""
    rate: float | None = None
    """The peak learning rate."""
    weight_decay: float | None = None
    """The decay of weight matrices and kernels."""
    label_smoothing: float = 0.0
    """The share of each label that is spread over all classes."""
    balance: bool = False
    """Adjust the loss so that rare classes count as much as common ones."""
    shift: int | None = None
    """Move each training image by up to this many pixels."""
    flip: bool | None = None
    """Mirror training images at random. On for fashion-mnist and CIFAR, and off for your own data."""

    seed: int = 0
    """Decides the starting weights, the order of images and their augmentation."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is bfloat16 where the hardware is fast at it."""
    progress: bool = True
    """Show progress on standard error."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if (value is not None or field.default is not None) and (need := _unmet(field, value)):
                raise InputError(f"{_flag(field.name)} must be {need}, not {value!r}.")
        # A setting that would have no effect is a slip, and a run that ignored it would mislead.
        idle = [name for name in _CODE_SETTINGS if getattr(self, name) != getattr(Options, name)]
        if self.head != "code" and (idle := [name for name in idle if (self.head, name) != ("ocl", "beta")]):
            raise InputError(f"{_flag(idle[0])} needs --head code.")
        if self.penalty == "none" and (self.strength is not None or not self.squared):
            raise InputError("--strength and --no-squared need a penalty, such as --penalty conv.")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """Build options, with a helpful message for an unknown name."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - known:
            close = difflib.get_close_matches(name, known) or known
            raise InputError(f"There is no option {name!r}. Try {', '.join(close)}.")
        return cls(**keywords)


def _unmet(field: dataclasses.Field[Any], value: Any) -> str | None:
    """Return what the value should be, if it is not."""
    name = field.name
    finite = isinstance(value, numbers.Real) and math.isfinite(value)
    if get_origin(field.type) is Literal and value not in get_args(field.type):
        return f"one of {', '.join(get_args(field.type))}"
    if name in _AT_LEAST and not (
        isinstance(value, numbers.Integral) and _AT_LEAST[name] <= int(value) < 2**63
    ):
        return f"a whole number of at least {_AT_LEAST[name]}"
    if name in _POSITIVE and not (finite and value > 0):
        return "a positive number"
    if name in _SHARES and not (finite and 0 <= value <= 1):
        return "from 0 to 1"
    if name in _NOT_NEGATIVE and not (finite and value >= 0):
        return "zero or a positive number"
    return None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
