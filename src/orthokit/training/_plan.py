"""A run that is ready to start: its decoded images, and the config that its options resolve to."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orthokit._core.distributed import World
from orthokit._core.errors import InputError
from orthokit.config.backbone import Backbone, choose_backbone
from orthokit.config.options import Options
from orthokit.config.resolve import DataSummary, resolve
from orthokit.config.run_config import RunConfig
from orthokit.data import Dataset, Source, Split, decode_splits, natural_format
from orthokit.inference import Loader
from orthokit.init import OnDemand


@dataclass(frozen=True)
class Plan:
    """Training reads ``config``. The options are kept only so that an experiment can vary them."""

    _options: Options
    backbone: Backbone
    source: Source
    data: Dataset
    world: World

    @functools.cached_property
    def config(self) -> RunConfig:
        """The options, resolved for these images."""
        summary = DataSummary(self.data.classes, len(self.data.train), self.source.mirrors)
        return resolve(self._options, self.backbone, summary, self.world.device)

    def with_options(self, **changes: Any) -> "Plan":
        """Return the plan with other options of the head, the initialiser or the recipe."""
        return dataclasses.replace(self, _options=dataclasses.replace(self._options, **changes))

    def with_data(self, **splits: Any) -> "Plan":
        """Return the plan with other images in some splits."""
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **splits))

    def on_device(self) -> "Plan":
        """Return the plan with its training and validation images on its device, if they fit."""
        device = self.world.device
        return self.with_data(train=self.data.train.near(device), val=self.data.val.near(device))

    def loader(self, split: Split) -> Loader:
        """Return a split as batches of the model's inputs."""
        return Loader(split, self.config.spec.normaliser().to(self.world.device))

    def training_pair(self) -> tuple[OnDemand, Tensor]:
        """Return the training inputs and labels for an initialiser, which reads only what it samples."""
        device, train = self.world.device, self.data.train
        normaliser = self.config.spec.normaliser().to(device)
        return OnDemand(lambda rows: normaliser(train.pixels(rows).to(device)), len(train)), train.labels


def make_plan(source: Source, options: Options, world: World) -> Plan:
    """Choose the backbone, and decode the data for it."""
    if "train" not in source.parts:
        raise InputError(f"{source.name} has no training split, only {' and '.join(source.parts)}.")
    if options.validation is not None and "val" in source.parts:
        raise InputError(f"{source.name} has its own validation split. Leave --validation unset.")
    options = dataclasses.replace(options, progress=options.progress and world.is_primary)
    natural = natural_format(source.parts["train"].images)
    backbone = choose_backbone(options, dataclasses.replace(natural, white=source.white or natural.white))
    data = decode_splits(
        source,
        backbone.pixels,
        validation=options.validation,
        skip_unreadable=options.skip_unreadable,
        progress=options.progress,
    )
    data = dataclasses.replace(data, train=data.train.share(options.share))
    backbone = backbone._replace(normalisation=backbone.normalisation or _statistics(data.train))
    return Plan(options, backbone, source, data, world)


def _statistics(train: Split) -> tuple[list[float], list[float]]:
    step = math.ceil(len(train) * train.store[0].numel() / 2**22)
    std, mean = torch.std_mean(train.pixels(slice(None, None, step)).double() / 255, (0, 1, 2))
    return mean.tolist(), torch.where(std > 0, std, 1).tolist()
