"""Choosing the network and its input, which must be known before any image is decoded."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from orthokit._core.errors import InputError
from orthokit._core.registry import HEADS
from orthokit.config.options import Options, flag
from orthokit.data import PixelFormat
from orthokit.heads import head_kind
from orthokit.models import NETWORKS, zoo_entry

_PHOTO_MODEL = "resnet50.a1_in1k"
_PHOTO_SIDE = 128  # Colour images at least this large are taken for photos.
_SMALL_SIDE = 64  # Our own networks get images no larger than this, unless asked.


class Backbone(NamedTuple):
    """A network without its head. ``normalisation`` is the mean and deviation that its weights expect."""

    name: str
    stages: int
    pretrained: bool
    input_shape: tuple[int, int, int]
    pixels: PixelFormat
    normalisation: tuple[Sequence[float], Sequence[float]] | None


def choose_backbone(options: Options, natural: PixelFormat) -> Backbone:
    """Return the backbone for images of this format, or refuse options that do not suit it."""
    name, stages = options.model, options.stages or 1
    photos = natural.channels == 3 and min(natural.height, natural.width) >= _PHOTO_SIDE
    if name == "auto" and photos and options.pretrained:
        name, stages = _PHOTO_MODEL, options.stages or 2
    elif name == "auto":
        name = "swift"
    entry = None if name in NETWORKS else zoo_entry(name)
    pretrained = entry is not None and entry.has_weights and options.pretrained
    _check_options(options, name, pretrained)
    side = options.size or (entry.side if entry and (pretrained or entry.fixed_side) else None)
    if entry and entry.fixed_side and side != entry.side:
        raise InputError(f"{name} takes images of {entry.side} pixels only. Leave --size unset.")
    shrink = min(1, (entry.side if entry else _SMALL_SIDE) / max(natural.height, natural.width))
    height, width = (side or max(1, round(length * shrink)) for length in (natural.height, natural.width))
    channels = 3 if entry else natural.channels
    # Images smaller than the input are held as they are, and enlarged a batch at a time.
    pixels = dataclasses.replace(
        natural, height=min(height, natural.height), width=min(width, natural.width), channels=channels
    )
    normalisation = (entry.mean, entry.std) if entry and pretrained and natural.white else None
    return Backbone(name, stages, pretrained, (channels, height, width), pixels, normalisation)


def _check_options(options: Options, name: str, pretrained: bool) -> None:
    """An option that would have no effect is a slip, and a run that ignored it would mislead."""
    if pretrained and options.init not in ("default", "data"):
        raise InputError(f"--init {options.init} would undo {name}'s pretraining. Add --no-pretrained.")
    if options.width not in (None, 1) and name not in NETWORKS:
        raise InputError(f"--width applies to {', '.join(NETWORKS)}, and not to {name}.")
    if options.stages not in (None, 1) and name in NETWORKS:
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
