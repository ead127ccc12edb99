"""Everything that decides a classifier's layers, and building them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import in_mode
from orthokit._core.limits import LARGEST_SIDE, MOST_CLASSES
from orthokit.heads import head_kind
from orthokit.models._networks import NETWORKS, Shape
from orthokit.models._zoo import zoo_model


@dataclass(frozen=True)
class Architecture:
    """A model's layers. No field is left to a default, so a saved model is rebuilt as it was."""

    name: str
    width: float
    input_shape: tuple[int, int, int]
    classes: int
    head: str
    """A registered name."""
    code: dict[str, Any]
    """The head's settings."""
    members: int
    stages: int
    """How many of a timm model's last stages are pooled and given to the head."""

    def __post_init__(self) -> None:
        if not (2 <= self.classes <= MOST_CLASSES and max(self.input_shape) <= LARGEST_SIDE):
            raise InputError(
                f"A model has 2 to {MOST_CLASSES:,} classes and an input of at most {LARGEST_SIDE:,} pixels "
                f"a side, not {self.classes:,} and {max(self.input_shape):,}."
            )


def build(architecture: Architecture, *, pretrained: bool = False) -> nn.Module:
    """Return a new model, with random weights except in a pretrained body."""
    channels, *size = architecture.input_shape
    classes, example = architecture.classes, torch.zeros(2, channels, *size)
    ours = NETWORKS.get(architecture.name)
    bodies = [
        ours(Shape(channels, min(size), classes, architecture.width))
        if ours
        else zoo_model(architecture.name, architecture.stages, pretrained=pretrained)
        for _ in range(architecture.members)
    ]
    try:
        with torch.no_grad(), in_mode(bodies[0], training=False):
            bodies[0](example[:1])
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"{architecture.name} cannot take images of {size[1]}×{size[0]} pixels. Use a larger --size."
        ) from error
    if ours and architecture.head == "linear":  # Our networks are built with it.
        return bodies[0]
    return head_kind(architecture.head).attach(bodies, classes, example, **architecture.code)
