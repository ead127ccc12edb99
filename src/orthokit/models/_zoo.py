"""Models from timm, or from torchvision where timm lacks the name."""

import difflib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit.models._networks import NETWORKS

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ZooEntry:
    """The colour input that a model was designed for."""

    side: int
    fixed_side: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    has_weights: bool


def zoo_entry(name: str) -> ZooEntry:
    """Look a model up, without building or downloading it."""
    import timm

    if not _in_timm(name):
        return ZooEntry(224, "vit" in name, *_IMAGENET, has_weights=True)
    try:
        config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"{error} Leave out the part of the model's name after the dot.") from error
    return ZooEntry(
        config.input_size[-1], config.fixed_input_size, config.mean, config.std, config.has_weights
    )


class _Stages(nn.Module):
    """A classifier on the mean features of several stages. On few photos it beats one on the last alone."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body, self.channel_axis = body, -1 if getattr(body, "output_fmt", None) == "NHWC" else 1
        self.head = nn.Linear(sum(body.feature_info.channels()), 2)

    def forward(self, inputs: Tensor) -> Tensor:
        maps = (features.movedim(self.channel_axis, 1) for features in self.body(inputs))
        return self.head(torch.cat([features.mean((2, 3)) for features in maps], 1))


def zoo_model(name: str, stages: int = 1, *, pretrained: bool) -> nn.Module:
    """Build a model with the classifier that it came with, or with one on several stages."""
    import timm
    from torchvision import models

    last = tuple(range(-stages, 0))
    if stages > 1 and not _has_stages(name, last):
        raise InputError(f"--stages {stages} needs a timm model with that many, and {name} is not one.")
    try:
        if stages > 1:
            return _Stages(
                timm.create_model(name, pretrained=pretrained, features_only=True, out_indices=last)
            )
        if _in_timm(name):
            return timm.create_model(name, pretrained=pretrained)
        if pretrained:
            return models.get_model(name, weights="DEFAULT")
        # GoogLeNet is built differently with weights and without, unless told.
        same = {"aux_logits": False, "transform_input": True, "init_weights": False}
        return models.get_model(name, **same if name == "googlenet" else {})
    except (OSError, RuntimeError) as error:
        if not pretrained:
            raise
        raise InputError(
            f"Could not download the weights of {name}. Check the connection, "
            "or pass --no-pretrained to train from scratch."
        ) from error


def _has_stages(name: str, indices: tuple[int, ...]) -> bool:
    import timm

    if not _in_timm(name):
        return False
    try:
        with torch.device("meta"):
            _Stages(timm.create_model(name, pretrained=False, features_only=True, out_indices=indices))
    except (IndexError, AssertionError, RuntimeError):
        return False
    return True


def _in_timm(name: str) -> bool:
    """Return which library has the model. Only registered names pass, as a name may come from a file."""
    import timm
    from torchvision import models

    if timm.is_model(name) and ":" not in name:
        return True
    if name in models.list_models(models):
        return False
    close = difflib.get_close_matches(name, [*NETWORKS, *timm.list_models(), *models.list_models(models)])
    raise InputError(
        f"There is no model {name!r}. Use {', '.join(NETWORKS)}, or a timm or torchvision name"
        + (f" such as {', '.join(close)}." if close else ".")
    )
