"""Deriving what the options leave open: the model, its input, and the recipe."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from orthokit.codes import codebook
from orthokit.data import Dataset, Normaliser, PixelFormat, Source, batch_count, decode_splits, natural_format
from orthokit.errors import InputError
from orthokit.hardware import has_fast_bfloat16
from orthokit.heads import DEFAULT_BETA, default_sharpness, joint_length
from orthokit.models import NETWORKS, Architecture, zoo_entry
from orthokit.penalties import DEFAULT_STRENGTHS
from orthokit.training.options import Options

_PHOTO_MODEL = "resnet18.a1_in1k"
_PHOTO_SIDE = 128  # Colour images at least this large are taken for photos.
_SMALL_SIDE = 64  # Our own networks get images no larger than this, unless asked.
_RATES = {"muon": 0.01, "adam": 0.005, "sgd": 0.2}
_FINE_TUNING_RATES = {"muon": 3e-4, "adam": 1e-4, "sgd": 3e-3}


@dataclass(frozen=True)
class Blueprint:
    """All that a model file needs beside its weights."""

    classes: list[str]
    architecture: Architecture
    pixels: PixelFormat
    mean: list[float]
    std: list[float]

    def normaliser(self) -> Normaliser:
        """Return the step from pixels to the model's input."""
        return Normaliser(self.mean, self.std, self.architecture.input_shape[1:])


@dataclass(frozen=True)
class Recipe:
    """How the loop trains, with nothing left open."""

    optimizer: str
    epochs: int
    batch_size: int
    rate: float
    weight_decay: float
    shift: int
    flip: bool
    beta: float | None
    strength: float | None
    pretrained: bool
    precision: str


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start."""

    options: Options
    data: Dataset
    blueprint: Blueprint
    recipe: Recipe
    device: torch.device


def choose_device(name: str) -> torch.device:
    """Return the device of this name, or for ``auto`` the fastest."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = [*(["cuda"] if gpus else []), *gpus, "cpu"]
    if name != "auto" and name not in usable:
        raise InputError(f"--device {name} is not available here. Use auto, {', '.join(usable)}.")
    return torch.device(usable[0] if name == "auto" else name)


def make_plan(source: Source, options: Options) -> Plan:
    """Decode the data, and settle every open option."""
    device = choose_device(options.device)
    if "train" not in source.parts:
        raise InputError(f"{source.name} has no training split, only {' and '.join(source.parts)}.")
    natural = natural_format(source.parts["train"].images)
    name = options.model
    if name == "auto":
        photos = natural.channels == 3 and min(natural.height, natural.width) >= _PHOTO_SIDE
        name = _PHOTO_MODEL if photos and options.pretrained else "compact"
    entry = None if name in NETWORKS else zoo_entry(name)
    pretrained = entry is not None and entry.has_weights and options.pretrained
    _check_fit(options, name, pretrained)

    side = options.size or (entry.side if entry and (pretrained or entry.fixed_side) else None)
    if entry and entry.fixed_side and side != entry.side:
        raise InputError(f"{name} takes images of {entry.side} pixels only. Leave --size unset.")
    shrink = min(1, (entry.side if entry else _SMALL_SIDE) / max(natural.height, natural.width))
    height, width = (side or max(1, round(length * shrink)) for length in (natural.height, natural.width))
    # Images smaller than the input are held as they are, and enlarged a batch at a time.
    channels = 3 if entry else natural.channels
    white = source.white or natural.white
    pixels = PixelFormat(min(height, natural.height), min(width, natural.width), channels, white)
    data = decode_splits(source, pixels)

    mean, std = (list(entry.mean), list(entry.std)) if entry and pretrained and white else _statistics(data)
    classes = len(data.classes)
    architecture = Architecture(
        name,
        options.width,
        (channels, height, width),
        classes,
        "code" if options.head == "ocl" else options.head,
        _code_settings(options, classes),
        options.members,
    )
    recipe = _recipe(options, data, pixels, device, pretrained=pretrained, mirrors=source.mirrors)
    return Plan(options, data, Blueprint(data.classes, architecture, pixels, mean, std), recipe, device)


def _check_fit(options: Options, name: str, pretrained: bool) -> None:
    if pretrained and options.init not in ("default", "data"):
        raise InputError(f"--init {options.init} would undo {name}'s pretraining. Add --no-pretrained.")
    if options.head == "ocl" and name != "ocl":
        raise InputError("--head ocl needs --model ocl, whose features are as long as its codes.")
    if options.width != 1 and name not in NETWORKS:
        raise InputError(f"--width applies to {', '.join(NETWORKS)}, and not to {name}.")


def _statistics(data: Dataset) -> tuple[list[float], list[float]]:
    pixels = data.train.pixels
    some = pixels[:: math.ceil(pixels.numel() / 2**22)].double() / 255
    std, mean = torch.std_mean(some, (0, 1, 2))
    return mean.tolist(), torch.where(std > 0, std, 1).tolist()


def _code_settings(options: Options, classes: int) -> dict[str, Any]:
    if options.head == "ocl":
        length = max(255, codebook(classes, family="kasami").shape[1])
        return {"length": length, "family": "kasami", "sharpness": length / 2, "project": False}
    if options.head != "code":
        return {}
    length = options.code_length or joint_length(classes, options.codes, options.members)
    sharpness = options.sharpness or default_sharpness(classes)
    return {"length": length, "family": options.codes, "sharpness": sharpness, "project": True}


def _recipe(
    options: Options,
    data: Dataset,
    pixels: PixelFormat,
    device: torch.device,
    *,
    pretrained: bool,
    mirrors: bool,
) -> Recipe:
    count, side = len(data.train), min(pixels.height, pixels.width)
    optimizer = options.optimizer if options.optimizer != "auto" else "adam" if pretrained else "muon"
    batch_size = options.batch_size or (32 if pretrained or count < 500 else 64 if count < 5000 else 128)
    epochs = _given(options.epochs, 3 if pretrained else min(60, max(5, round(500 / math.sqrt(count)))))
    rate = options.rate or (_FINE_TUNING_RATES if pretrained else _RATES)[optimizer]
    steps = max(1, epochs * batch_count(count, batch_size))
    # What matters is how far decay alone would shrink a weight over the whole run.
    shrinkage, strongest = (1, 5e-3) if optimizer == "sgd" else (4, 0.5)
    decay = 0.0 if pretrained else min(shrinkage / (rate * steps), strongest)
    fast = "bfloat16" if has_fast_bfloat16(device) else "float32"
    return Recipe(
        optimizer=optimizer,
        epochs=epochs,
        batch_size=batch_size,
        rate=rate,
        weight_decay=_given(options.weight_decay, decay),
        shift=_given(options.shift, round(side / 16)),
        flip=_given(options.flip, mirrors),
        beta=_given(options.beta, {"code": DEFAULT_BETA, "ocl": 0.9}.get(options.head)),
        strength=_given(options.strength, DEFAULT_STRENGTHS.get(options.penalty)),
        pretrained=pretrained,
        precision=fast if options.precision == "auto" else options.precision,
    )


def _given(value: Any, otherwise: Any) -> Any:
    return otherwise if value is None else value


def settings(plan: Plan) -> dict[str, Any]:
    """Return the options that would repeat this run, without any that name a place on this machine."""
    chosen = dataclasses.asdict(plan.options) | dataclasses.asdict(plan.recipe)
    chosen["model"] = plan.blueprint.architecture.name
    return {
        name: value
        for name, value in chosen.items()
        if name not in ("out", "overwrite", "device", "progress")
    }
