"""Choosing the network and its input, which must be known before any image is decoded."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from orthokit._core.errors import InputError
from orthokit._core.isolation import seeded
from orthokit._core.registry import HEADS
from orthokit.config.options import Options, flag
from orthokit.data import PixelFormat
from orthokit.heads import head_kind
from orthokit.models import (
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
    side = options.size or (entry.side if pretrained or entry.fixed_side else None)
    if entry.fixed_side and side != entry.side:
        raise InputError(f"{name} takes images of {entry.side} pixels only. Leave --size unset.")
    shrink = min(1, entry.side / max(natural.height, natural.width))
    height, width = (side or max(1, round(length * shrink)) for length in (natural.height, natural.width))
    channels = channels or natural.channels
    # Images smaller than the input are held as they are, and enlarged a batch at a time.
    pixels = dataclasses.replace(
        natural, height=min(height, natural.height), width=min(width, natural.width), channels=channels
    )
    normalisation = (
        (entry.mean, entry.std) if pretrained and natural.white and len(entry.mean) == channels else None
    )
    return Backbone(name, stages, pretrained, (channels, height, width), pixels, normalisation)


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
