"""Deriving what the options leave open: the model, its input, and the images to train on."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of
from orthokit.codes import codebook
from orthokit.data import Dataset, Normaliser, PixelFormat, Source, Split, decode_splits, natural_format
from orthokit.heads import default_sharpness, joint_length
from orthokit.init import OnDemand
from orthokit.models import NETWORKS, Architecture, zoo_entry
from orthokit.training._metrics import Loader, Scorer
from orthokit.training._recipe import Recipe, make_recipe
from orthokit.training._team import Team
from orthokit.training.options import LOCAL, Options

_PHOTO_MODEL = "resnet50.a1_in1k"
_SWIFT_WIDTHS = {"cpu": 0.5, "cuda": 1.0}
# Within these, the code head and the penalty measure no worse than without, for the same time.
_MOST_CODED, _PENALISED_BELOW = 100, 1000
_PHOTO_SIDE = 128  # Colour images at least this large are taken for photos.
_SMALL_SIDE = 64  # Our own networks get images no larger than this, unless asked.


@dataclass(frozen=True)
class Blueprint:
    """All that a model file needs beside its weights."""

    classes: list[str]
    architecture: Architecture
    pixels: PixelFormat
    mean: list[float]
    std: list[float]
    views: int
    temperature: float = 1.0

    def normaliser(self) -> Normaliser:
        """Return the step from pixels to the model's input."""
        return Normaliser(self.mean, self.std, self.architecture.input_shape[1:])

    def scorer(self, model: nn.Module) -> Scorer:
        """Return the whole way from pixels to scores, on the model's device."""
        return Scorer(model, self.normaliser().to(device_of(model)), self.views, self.temperature)


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start."""

    options: Options
    data: Dataset
    blueprint: Blueprint
    recipe: Recipe
    team: Team
    mirrors: bool
    """Whether a mirror image is known to keep its class."""

    def varied(self, **changes: Any) -> "Plan":
        """Return the plan with other options of the head, the start or the recipe, on the same images."""
        options, old = dataclasses.replace(self.options, **changes), self.blueprint
        architecture = dataclasses.replace(old.architecture, **_head(options, len(old.classes)))
        recipe = make_recipe(
            options,
            self.data,
            old.pixels,
            self.team.device,
            pretrained=self.recipe.pretrained,
            mirrors=self.mirrors,
        )
        return dataclasses.replace(
            self,
            options=options,
            blueprint=dataclasses.replace(old, architecture=architecture),
            recipe=recipe,
        )

    def with_data(self, **splits: Any) -> "Plan":
        """Return the plan with other images in some splits, and the same recipe."""
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **splits))

    def near(self) -> "Plan":
        """Return the plan with its training and validation images on its device, if they fit."""
        return self.with_data(
            train=self.data.train.near(self.team.device), val=self.data.val.near(self.team.device)
        )

    def loader(self, split: Split) -> Loader:
        """Return a split as batches of the model's inputs."""
        return Loader(split, Scorer(nn.Identity(), self.blueprint.normaliser().to(self.team.device)))

    def training_pair(self) -> tuple[OnDemand, Tensor]:
        """Return the training inputs and labels for an initialiser, which reads only what it samples."""
        device, train, normaliser = self.team.device, self.data.train, self.blueprint.normaliser()
        normaliser.to(device)
        return OnDemand(lambda rows: normaliser(train.pixels(rows).to(device)), len(train)), train.labels

    @property
    def shows_progress(self) -> bool:
        """Whether this process draws progress bars."""
        return self.options.progress and self.team.leads

    def settings(self) -> dict[str, Any]:
        """Return the options that would repeat this run, on any machine."""
        architecture = self.blueprint.architecture
        chosen = vars(self.options) | vars(self.recipe)
        chosen |= {"model": architecture.name, "width": architecture.width, "stages": architecture.stages}
        return {name: value for name, value in chosen.items() if name not in LOCAL}


def make_plan(source: Source, options: Options, team: Team) -> Plan:
    """Decode the data, and settle every open option."""
    if "train" not in source.parts:
        raise InputError(f"{source.name} has no training split, only {' and '.join(source.parts)}.")
    if options.validation is not None and "val" in source.parts:
        raise InputError(f"{source.name} has its own validation split. Leave --validation unset.")
    natural = natural_format(source.parts["train"].images)
    name, stages = options.model, options.stages or 1
    if name == "auto":
        photos = natural.channels == 3 and min(natural.height, natural.width) >= _PHOTO_SIDE
        name, stages = (
            (_PHOTO_MODEL, options.stages or 2) if photos and options.pretrained else ("swift", stages)
        )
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
    data = decode_splits(
        source,
        pixels,
        validation=options.validation,
        skip_unreadable=options.skip_unreadable,
        progress=options.progress and team.leads,
    )
    data = dataclasses.replace(data, train=data.train.share(options.share))
    options = options.with_methods(
        code_head=name == "swift" and len(data.classes) <= _MOST_CODED,
        penalty=name == "swift" and len(data.train) < _PENALISED_BELOW,
    )

    mean, std = (entry.mean, entry.std) if entry and pretrained and white else _statistics(data.train)
    architecture = Architecture(
        name,
        options.width or (_SWIFT_WIDTHS[team.device.type] if name == "swift" else 1.0),
        (channels, height, width),
        len(data.classes),
        stages=stages,
        **_head(options, len(data.classes)),
    )
    recipe = make_recipe(options, data, pixels, team.device, pretrained=pretrained, mirrors=source.mirrors)
    views = 1 if not options.tta else 6 if recipe.flip else 3
    blueprint = Blueprint(data.classes, architecture, pixels, list(mean), list(std), views)
    return Plan(options, data, blueprint, recipe, team, source.mirrors)


def _check_fit(options: Options, name: str, pretrained: bool) -> None:
    if pretrained and options.init not in ("default", "data"):
        raise InputError(f"--init {options.init} would undo {name}'s pretraining. Add --no-pretrained.")
    if options.head == "ocl" and name != "ocl":
        raise InputError("--head ocl needs --model ocl, whose features are as long as its codes.")
    if options.width not in (None, 1) and name not in NETWORKS:
        raise InputError(f"--width applies to {', '.join(NETWORKS)}, and not to {name}.")
    if options.stages not in (None, 1) and name in NETWORKS:
        raise InputError(f"--stages applies to timm models, and not to {name}.")


def _statistics(train: Split) -> tuple[list[float], list[float]]:
    step = math.ceil(len(train) * train.store[0].numel() / 2**22)
    std, mean = torch.std_mean(train.pixels(slice(None, None, step)).double() / 255, (0, 1, 2))
    return mean.tolist(), torch.where(std > 0, std, 1).tolist()


def _head(options: Options, classes: int) -> dict[str, Any]:
    head = "code" if options.head == "ocl" else options.head
    return {"head": head, "code": _code_settings(options, classes), "members": options.members}


def _code_settings(options: Options, classes: int) -> dict[str, Any]:
    if options.head == "ocl":
        length = max(255, codebook(classes, family="kasami").shape[1])
        return {"length": length, "family": "kasami", "sharpness": length / 2, "project": False}
    if options.head != "code":
        return {}
    length = options.code_length or joint_length(classes, options.codes, options.members)
    sharpness = options.sharpness or default_sharpness(classes)
    return {"length": length, "family": options.codes, "sharpness": sharpness, "project": True}
