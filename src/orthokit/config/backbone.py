"""Choosing the network and its input, which must be known before any image is decoded."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from orthokit._core.errors import InputError
from orthokit._core.isolation import seeded
from orthokit._core.registry import HEADS
from orthokit.config.options import PENALTY_SETTINGS, Options, flag
from orthokit.data import PixelFormat
from orthokit.heads import head_kind
from orthokit.models import (
    CERTIFIED,
    CUSTOM,
    NETWORKS,
    PHOTO_MODEL,
    PHOTO_STAGES,
    Factory,
    ZooEntry,
    custom_entry,
    zoo_entry,
)

_PHOTO_SIDE = 128  # Images at least this large are taken for photos.
_SMALL_SIDE = 64  # Our own networks get images no larger than this, unless asked.
CERTIFIED_SETTINGS = {
    **{
        "model": CERTIFIED,
        "pretrained": False,
        "stages": 1,
        "head": "linear",
        "penalty": "none",
        "tta": False,
    },
    **{"init": "default", "optimizer": "muon", "weight_decay": 0.0, "label_smoothing": 0.0, "keep": "last"},
    "balance": False,
}
"""What a certified run fixes."""


class Backbone(NamedTuple):
    """A network without its head. ``normalisation`` is the mean and deviation that its weights expect."""

    name: str
    stages: int
    pretrained: bool
    input_shape: tuple[int, int, int]
    pixels: PixelFormat
    normalisation: tuple[Sequence[float], Sequence[float]] | None


def choose_backbone(options: Options, natural: PixelFormat, factory: Factory | None = None) -> Backbone:
    """Return the backbone for images of this format, or refuse options that do not suit it."""
    if options.certify is not None or options.model == CERTIFIED:
        return _certified_backbone(options, natural)
    name = options.model
    if name == "auto":
        photos = min(natural.height, natural.width) >= _PHOTO_SIDE and options.pretrained is not False
        name = PHOTO_MODEL if photos else "swift"
    stages = options.stages or (PHOTO_STAGES if name == PHOTO_MODEL else 1)
    channels: int | None
    if factory is not None:
        with seeded(0, torch.device("cpu")):
            entry, channels = custom_entry(factory())
        pretrained = entry.has_weights if options.pretrained is None else options.pretrained
    elif name in NETWORKS:
        entry, channels, pretrained = ZooEntry(_SMALL_SIDE, False, (), (), False), None, False
    else:
        entry, channels, pretrained = zoo_entry(name), 3, options.pretrained is not False
    _check_options(options, name, pretrained)
    side = options.size or (entry.side if (pretrained and entry.mean) or entry.fixed_side else None)
    if entry.fixed_side and side != entry.side:
        raise InputError(f"{name} takes images of {entry.side} pixels only. Leave --size unset.")
    height, width = (side, side) if side else _shrunk(natural, entry.side)
    channels = channels or natural.channels
    # Images smaller than the input are held as they are, and enlarged a batch at a time.
    pixels = dataclasses.replace(
        natural, height=min(height, natural.height), width=min(width, natural.width), channels=channels
    )
    normalisation = (
        (entry.mean, entry.std) if pretrained and natural.white and len(entry.mean) == channels else None
    )
    return Backbone(name, stages, pretrained, (channels, height, width), pixels, normalisation)


def _shrunk(natural: PixelFormat, side: int) -> tuple[int, int]:
    shrink = min(1, side / max(natural.height, natural.width))
    return max(1, round(natural.height * shrink)), max(1, round(natural.width * shrink))


def _certified_backbone(options: Options, natural: PixelFormat) -> Backbone:
    if options.certify is None:
        raise InputError(f"--model {CERTIFIED} needs --certify RADIUS.")
    for name, value in options.changed().items():
        if name in (
            *CERTIFIED_SETTINGS,
            *PENALTY_SETTINGS,
            *head_kind("code").options,
        ) and value != CERTIFIED_SETTINGS.get(name):
            raise InputError(
                f"{flag(name)} {value} does not go with --certify, whose proof needs its own orthogonal "
                "network and recipe. Leave it out."
            )
    if natural.white is None:
        raise InputError(
            "--certify measures in pixels from 0 to 1. Scale the arrays to that, or to 0 to 255."
        )
    height, width = (options.size, options.size) if options.size else _shrunk(natural, _SMALL_SIDE)
    pixels = dataclasses.replace(
        natural, height=height, width=width
    )  # The radius is at the model's own size.
    return Backbone(CERTIFIED, 1, False, (natural.channels, height, width), pixels, None)


def _check_options(options: Options, name: str, pretrained: bool) -> None:
    """An option that would have no effect is a slip, and a run that ignored it would mislead."""
    if pretrained and options.init not in ("auto", "default", "data"):
        raise InputError(f"--init {options.init} would undo {name}'s pretraining. Add --no-pretrained.")
    if options.width not in (None, 1) and name not in NETWORKS:
        raise InputError(f"--width applies to {', '.join(NETWORKS)}, and not to {name}.")
    if options.stages not in (None, 1) and name in (*NETWORKS, CUSTOM):
        raise InputError(f"--stages applies to timm models, and not to {name}.")
    if options.head == "auto":
        return
    kind = head_kind(options.head)
    if kind.network not in (None, name):
        raise InputError(
            f"--head {options.head} needs --model {kind.network}, whose features it is made for."
        )
    for head in HEADS:
        for option in (options.changed().keys() - kind.options) & set(head_kind(head).options):
            raise InputError(f"{flag(option)} needs --head {head}.")
