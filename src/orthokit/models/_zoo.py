"""Published models: our default for photos, timm's, and torchvision's where timm lacks the name."""

import difflib
import errno
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit.models._dinov2 import DinoV2
from orthokit.models._networks import NETWORKS

PHOTO_MODEL, PHOTO_STAGES = "dinov2-small", 3
"""The default for photos, chosen by ``benchmarks/photo_backbones.py``."""
_PHOTO_SIDE = 154
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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
    if name == PHOTO_MODEL:
        return ZooEntry(_PHOTO_SIDE, False, *IMAGENET, has_weights=True)
    import timm
    from torchvision import models

    if (timm_name := _timm_name(name)) is None:
        preset = models.get_model_weights(name).DEFAULT.transforms()
        return ZooEntry(preset.crop_size[0], "vit" in name, tuple(preset.mean), tuple(preset.std), True)
    try:
        config = timm.get_pretrained_cfg(timm_name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"{error} Leave out the part of the model's name after the dot.") from error
    return ZooEntry(
        config.input_size[-1], config.fixed_input_size, config.mean, config.std, bool(config.has_weights)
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


def zoo_model(
    name: str, stages: int = 1, *, pretrained: bool, size: tuple[int, int] | None = None
) -> nn.Module:
    """Build a model with the classifier that it came with, or with one on several stages.

    ``size`` is the input's height and width, by default those of :func:`zoo_entry`. It decides the layers of
    DINOv2 and of torchvision's transformers. Only ``pretrained`` needs the network.
    """
    entry = zoo_entry(name)
    if pretrained and not entry.has_weights:
        raise _no_weights(name)
    size = size or (entry.side, entry.side)
    try:
        if name == PHOTO_MODEL:
            return DinoV2(stages, size, pretrained=pretrained)
        if timm_name := _timm_name(name):
            return _timm_model(timm_name, stages, pretrained)
        return _torchvision_model(name, stages, pretrained, size[0])
    except OSError as error:
        if not pretrained or error.errno == errno.ENOMEM:
            raise
        raise InputError(
            f"Could not download the weights of {name}: {error.strerror or error}\n"
            "Check the connection and the cache folder, or pass --no-pretrained to train from scratch."
        ) from error


def _timm_model(name: str, stages: int, pretrained: bool) -> nn.Module:
    import timm

    if stages == 1:
        return timm.create_model(name, pretrained=pretrained)
    last = tuple(range(-stages, 0))
    try:
        return _Stages(timm.create_model(name, pretrained=pretrained, features_only=True, out_indices=last))
    except (IndexError, AssertionError) as error:
        raise _no_stages(name, stages) from error


def _torchvision_model(name: str, stages: int, pretrained: bool, side: int) -> nn.Module:
    from torchvision import models

    if stages > 1:
        raise _no_stages(name, stages)
    if pretrained:
        return models.get_model(name, weights="DEFAULT")
    # These are built differently with weights and without, unless told.
    if name == "googlenet":
        return models.get_model(name, aux_logits=False, transform_input=True, init_weights=False)
    return models.get_model(name, **{"image_size": side} if name.startswith("vit_") else {})


def _no_stages(name: str, stages: int) -> InputError:
    return InputError(f"--stages {stages} needs a timm model with that many, and {name} is not one.")


def _no_weights(name: str) -> InputError:
    import timm

    architectures = sorted({tagged.partition(".")[0] for tagged in timm.list_pretrained()})
    close = difflib.get_close_matches(
        name, [other for other in architectures if name in other] or architectures
    )
    return InputError(
        f"{name} has no published weights. Pass --no-pretrained to train it from scratch, or use a model "
        + (f"that has some, such as {', '.join(close)}." if close else "that has some.")
    )


def _timm_name(name: str) -> str | None:
    """Return timm's current name for a model, or None for one of torchvision's.

    Only registered names pass, as a name may come from a file.
    """
    import timm
    from torchvision import models

    architecture, _, tag = name.partition(".")
    current = timm.models.get_deprecated_models().get(architecture, architecture)
    if current and timm.is_model(current) and ":" not in name:
        return f"{current.partition('.')[0]}.{tag}" if tag else current
    if name in models.list_models(models):
        return None
    ours = [*NETWORKS, PHOTO_MODEL]
    close = difflib.get_close_matches(name, [*ours, *timm.list_models(), *models.list_models(models)])
    raise InputError(
        f"There is no model {name!r}. Use {', '.join(ours)}, or a timm or torchvision name"
        + (f" such as {', '.join(close)}." if close else ".")
    )
