"""A run that is ready to start: its decoded images, and the config that its options resolve to."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from orthokit._core.batches import OnDemand
from orthokit._core.distributed import World
from orthokit._core.errors import InputError
from orthokit.config.backbone import Backbone, choose_backbone
from orthokit.config.options import STEP_SETTINGS, Options, flag
from orthokit.config.resolve import DataSummary, fits_head_alone, resolve
from orthokit.config.run_config import RunConfig
from orthokit.config.user_code import UserCode, require_user_code
from orthokit.data import Dataset, Source, Split, decode_splits, natural_format
from orthokit.inference import Loader


@dataclass(frozen=True)
class Plan:
    """Training reads ``config``. The options are kept only so that an experiment can vary them."""

    _options: Options
    backbone: Backbone
    source: Source
    data: Dataset
    world: World
    user: UserCode
    frozen: bool = False
    """Whether the run fits a linear head to a pretrained body's features, and takes no steps."""
    legacy: bool = False
    """Whether the data was decoded and cut as version 0.2 did, to finish what that started."""
    constrained: tuple[str, ...] = ()
    """Patterns of the layers that an experiment holds orthogonal. They must start so."""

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

    def check_options(self) -> None:
        """Refuse an option that would have no effect, as a run that ignored it would mislead."""
        config, given = self.config, self._options.changed()
        idle = () if config.epochs else (*STEP_SETTINGS, *(() if config.pretrained else ("balance",)))
        unset = self.with_options(**{name: getattr(Options, name) for name in idle})
        for name in (name for name in idle if name in given):
            if given[name] != unset.config.settings[name] and (name, given[name]) != ("penalty", "none"):
                raise InputError(f"{flag(name)} has no effect with --epochs 0. Leave out one of them.")
        if config.keep == "best" and not self.data.val:
            raise InputError("--keep best needs validation images, and there are none.")

    def on_device(self) -> "Plan":
        """Return the plan with its training and validation images on its device, if they fit."""
        device = self.world.device
        return self.with_data(train=self.data.train.to(device), val=self.data.val.to(device))

    def loader(self, split: Split) -> Loader:
        """Return a split as batches of the model's inputs."""
        return Loader(split, self.config.spec.normaliser().to(self.world.device))

    def training_pair(self) -> tuple[OnDemand, Tensor]:
        """Return the training inputs and labels for an initialiser, which reads only what it samples."""
        device, train = self.world.device, self.data.train
        normaliser = self.config.spec.normaliser().to(device)
        return OnDemand(lambda rows: normaliser(train.pixels(rows).to(device)), len(train)), train.labels


def make_plan(
    source: Source,
    options: Options,
    world: World,
    user: UserCode = UserCode(),  # noqa: B008
    *,
    backbone: Backbone | None = None,
    legacy: bool = False,
) -> Plan:
    """Choose the backbone, and decode the data for it. ``legacy`` cuts it as version 0.2 did."""
    require_user_code(options, user)
    if options.validation is not None and "val" in source.parts:
        raise InputError(f"{source.name} has its own validation split. Leave --validation unset.")
    options = dataclasses.replace(options, progress=options.progress and world.is_primary)
    if backbone is None:
        natural = natural_format(source.training.images, legacy=legacy)
        if source.white:
            natural = dataclasses.replace(natural, white=source.white, array_range=None)
        if source.file_range and not legacy:
            natural = dataclasses.replace(natural, file_range=source.file_range)
        backbone = choose_backbone(options, natural, user.model)
    class_size = options.share * len(source.training.labels) / len(source.classes)
    frozen = fits_head_alone(options, backbone, class_size)
    uses_all = frozen and not legacy  # Its score is cross-validated, and it has no epoch to choose.
    data = decode_splits(
        source,
        backbone.pixels,
        validation=0 if uses_all and options.validation is None else options.validation,
        cut_test=not uses_all,
        skip_unreadable=options.skip_unreadable,
        progress=options.progress,
        legacy=legacy,
    )
    data = dataclasses.replace(data, train=data.train.share(options.share))
    backbone = backbone._replace(normalisation=backbone.normalisation or _statistics(data.train))
    return Plan(
        dataclasses.replace(options, epochs=0) if frozen else options,
        backbone,
        source,
        data,
        world,
        user,
        frozen,
        legacy,
    )


def _statistics(train: Split) -> tuple[list[float], list[float]]:
    step = math.ceil(len(train) * train.store[0].numel() / 2**22)
    std, mean = torch.std_mean(train.pixels(slice(None, None, step)).double() / 255, (0, 1, 2))
    return mean.tolist(), torch.where(std > 0, std, 1).tolist()
