"""Resolving options, once: those that were given stand, and the rest follow from the data's size."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from orthokit._core.hardware import has_fast_bfloat16
from orthokit._core.registry import HEADS, PENALTIES, lookup
from orthokit.config.backbone import CERTIFIED_SETTINGS, Backbone
from orthokit.config.options import LOCAL, PENALTY_SETTINGS, STEP_SETTINGS, Options
from orthokit.config.run_config import ModelSpec, RunConfig
from orthokit.data import Augmentation, PixelFormat, batch_count
from orthokit.heads import head_kind
from orthokit.models import CUSTOM, Architecture, certified_defaults

_SWIFT_WIDTHS = {"cpu": 0.375, "bfloat16 cpu": 0.5, "cuda": 1.0}
# Smaller images are not pooled, so they cost as much as large ones, and hold less to learn.
_TINY_SIDE, _TINY_WIDTH, _TINY_EPOCHS = 12, 0.25, 0.5
# Within these, the code head and the penalty measure no worse than without, for the same time.
_MOST_CODED, _PENALISED_BELOW = 100, 1000
_LRS = {"muon": 0.012, "adam": 0.005, "sgd": 0.2}
_FINE_TUNING_LRS = {"muon": 3e-4, "adam": 1e-4, "sgd": 3e-3}
_FINE_TUNING_EPOCHS = 3
_FINE_TUNE_FROM = 500  # Images in a class. With fewer, the fitted head is hard to beat.
_GPU_EPOCHS = 4  # A GPU affords this many times the epochs, and still takes seconds.


class DataSummary(NamedTuple):
    """What the defaults depend on. ``mirrors`` is whether a mirror image is known to keep its class."""

    classes: list[str]
    train_size: int
    mirrors: bool


def resolve(options: Options, backbone: Backbone, data: DataSummary, device: torch.device) -> RunConfig:
    """Return the run that these options describe."""
    given = {name: value for name, value in vars(options).items() if value not in (None, "auto")}
    settings = vars(options) | _methods(options, backbone, data, device) | given
    settings |= {"model": backbone.name, "stages": backbone.stages, "pretrained": backbone.pretrained}
    if options.certify is not None:
        recipe = certified_defaults(
            backbone.input_shape, data.train_size, options.epochs, on_gpu=device.type == "cuda"
        )
        given = {**recipe, **given, **CERTIFIED_SETTINGS}
        settings |= given
    kind = head_kind(settings["head"])
    settings |= (
        _recipe(settings, backbone, data, device) | dict(kind.defaults) | _without(given, "pretrained")
    )
    architecture = Architecture(
        backbone.name,
        settings["width"],
        backbone.input_shape,
        len(data.classes),
        settings["head"],
        kind.arguments(len(data.classes), settings),
        options.members,
        backbone.stages,
    )
    assert backbone.normalisation is not None
    mean, std = map(list, backbone.normalisation)
    if options.certify is not None:  # The loss takes the bound from pixels to features to be 1.
        std = [1.0] * len(std)
    # With no training step to mirror images in, --flip takes the mean over each image and its mirror image.
    mirrored = settings["flip"] and (options.tta or not settings["epochs"])
    views = (3 if options.tta else 1) * (2 if mirrored else 1)
    layers = options.layers.split(",") if "," in options.layers else options.layers
    penalty = {"kind": settings["penalty"], "layers": layers, "squared": options.squared}
    derived = {
        "settings": _without(settings, *LOCAL),
        "spec": ModelSpec(data.classes, architecture, backbone.pixels, mean, std, views, settings["certify"]),
        "penalty": None if settings["penalty"] == "none" else penalty | {"strength": settings["strength"]},
        "augmentation": Augmentation(settings["shift"], settings["flip"], settings["cutout"]),
        "lr": settings["rate"],
    }
    return RunConfig(
        **{field.name: (settings | derived)[field.name] for field in dataclasses.fields(RunConfig)}
    )


def fits_head_alone(options: Options, backbone: Backbone, class_size: float) -> bool:
    """Return whether the run is a linear head on a frozen body's features, with no training steps."""
    changed = options.changed().keys()
    linear = options.head in ("auto", "linear") and not changed & head_kind("code").options
    if not (backbone.pretrained and linear and options.init in ("auto", "data")):
        return False
    if options.epochs is not None:
        return options.epochs == 0
    asks_for_steps = changed & {*STEP_SETTINGS, "compile"} - (
        {"penalty"} if options.penalty == "none" else set()
    )
    return class_size < _FINE_TUNE_FROM and not asks_for_steps


def _without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _methods(options: Options, backbone: Backbone, data: DataSummary, device: torch.device) -> dict[str, Any]:
    """Return the default methods and width. A method's own option also switches it on."""
    changed, swift = options.changed().keys(), backbone.name == "swift"
    usual = "code" if swift and len(data.classes) <= _MOST_CODED else "linear"
    penalised = changed & PENALTY_SETTINGS or (swift and data.train_size < _PENALISED_BELOW)
    return {
        "head": next((head for head in HEADS if changed & head_kind(head).options), usual),
        "penalty": "conv" if penalised else "none",
        "init": "data",
        "optimizer": "adam" if backbone.pretrained else "muon",
        "width": _swift_width(backbone, device) if swift else 1.0,
    }


def _swift_width(backbone: Backbone, device: torch.device) -> float:
    width = _SWIFT_WIDTHS[
        "bfloat16 cpu" if device.type == "cpu" and has_fast_bfloat16(device) else device.type
    ]
    return min(width, _TINY_WIDTH) if _is_tiny(backbone) else width


def _is_tiny(backbone: Backbone) -> bool:
    return max(backbone.input_shape[1:]) < _TINY_SIDE


def _recipe(
    settings: dict[str, Any], backbone: Backbone, data: DataSummary, device: torch.device
) -> dict[str, Any]:
    """Return the default training settings. Each follows those before it, whether given or derived."""
    pretrained, optimizer, on_gpu = backbone.pretrained, settings["optimizer"], device.type == "cuda"
    batch_size = settings["batch_size"] or (32 if pretrained else _batch_size(data.train_size, on_gpu))
    epochs = _epochs(backbone, data, on_gpu) if settings["epochs"] is None else settings["epochs"]
    lr = (_FINE_TUNING_LRS if pretrained else _LRS)[optimizer]
    if optimizer == "muon" and not pretrained:
        lr *= (batch_size / 128) ** 0.25
    lr = settings["rate"] or lr
    steps = max(1, epochs * batch_count(data.train_size, batch_size))
    # What matters is how far decay alone would shrink a weight over the whole run.
    shrinkage, strongest = (1, 5e-3) if optimizer == "sgd" else (min(12, 2 * math.sqrt(epochs)), 2)
    if backbone.name == CUSTOM:  # It may have no batch norm to undo the shrinking.
        strongest = min(strongest, 0.3)
    return {
        "epochs": epochs,
        "batch_size": batch_size,
        "rate": lr,
        "momentum": 0.75 if optimizer == "muon" else 0.9,
        "weight_decay": 0.0 if pretrained else min(shrinkage / (lr * steps), strongest),
        "label_smoothing": 0.0 if pretrained else 0.2,
        "shift": _shift(backbone.pixels, epochs),
        "flip": data.mirrors and (epochs > 0 or settings["tta"]),
        "cutout": 0,
        "strength": None
        if settings["penalty"] == "none"
        else lookup(PENALTIES, settings["penalty"]).default_strength,
        "precision": "bfloat16" if has_fast_bfloat16(device) else "float32",
    }


def _epochs(backbone: Backbone, data: DataSummary, on_gpu: bool) -> int:
    count, classes = data.train_size, len(data.classes)
    if backbone.pretrained:
        return _FINE_TUNING_EPOCHS
    length = 500 / math.sqrt(count) * max(1, classes / 10) ** 0.25
    epochs = min(60, max(5, round(length * (_TINY_EPOCHS if _is_tiny(backbone) else 1))))
    return min(200, epochs * _GPU_EPOCHS) if on_gpu else epochs


def _batch_size(count: int, on_gpu: bool) -> int:
    if on_gpu and count >= 4000:
        return 500 if count >= 20_000 else 250
    return 32 if count < 500 else 64 if count < 5000 else 128


def _shift(pixels: PixelFormat, epochs: int) -> int:
    """A short run has no time to overfit. Grey sets are mostly centred, and lose by long shifts."""
    side = min(pixels.height, pixels.width)
    return min(side // (8 if pixels.channels == 3 else 24), round(side * epochs / 128))
