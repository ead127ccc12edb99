"""Everything that decides a classifier's layers, and building them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orthokit._core.errors import InputError
from orthokit._core.hardware import is_out_of_memory
from orthokit._core.isolation import in_mode
from orthokit._core.limits import LARGEST_SIDE, MOST_CLASSES
from orthokit.heads import head_kind
from orthokit.models._certified import CERTIFIED, certified_network
from orthokit.models._custom import CUSTOM, Factory
from orthokit.models._dinov2 import DinoV2
from orthokit.models._networks import NETWORKS, Shape
from orthokit.models._zoo import zoo_model
from orthokit.operators import scores_of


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

    @property
    def channels_last(self) -> bool:
        """Whether the model takes that memory format, which is quicker.

        A user's network may call ``view``, which fails on it. And with AVX2, oneDNN corrupts memory in the
        gradient of a strided 1×1 convolution on fewer channels than a vector holds.
        """
        return self.name != CUSTOM and not (self.name == "cifar-resnet18" and self.width < 0.25)

    def telling_layers(self, model: nn.Module) -> list[nn.Conv2d]:
        """Return the hidden layers whose inputs tell an unknown image better than the classifier's does."""
        # Trained on few classes, swift's last layer keeps little else.
        parts = model.modules() if self.name == "swift" else ()
        return [part for part in parts if isinstance(part, nn.Conv2d)][1:]


def build(
    architecture: Architecture, *, pretrained: bool = False, factory: Factory | None = None
) -> nn.Module:
    """Return a new model, with random weights except in a pretrained body or what ``factory`` makes."""
    name, classes, (channels, height, width) = (
        architecture.name,
        architecture.classes,
        architecture.input_shape,
    )

    if name == CERTIFIED:
        return certified_network((channels, height, width), classes, architecture.width)

    def body() -> nn.Module:
        if factory is not None:
            return factory()
        if name in NETWORKS:
            return NETWORKS[name](Shape(channels, min(height, width), classes, architecture.width))
        return zoo_model(name, architecture.stages, pretrained=pretrained, size=(height, width))

    bodies, example = [body() for _ in range(architecture.members)], torch.zeros(2, channels, height, width)
    if isinstance(bodies[0], DinoV2) and architecture.head == "linear" and len(bodies) == 1:
        return bodies[0].reset_classifier(classes)
    try:
        with torch.no_grad(), in_mode(bodies[0], training=False):
            output = bodies[0](example[:1])
    except (RuntimeError, AssertionError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{'Your network' if factory else name} cannot take {channels}-channel images "
            f"of {width}×{height} pixels ({str(error).strip().partition(chr(10))[0]}). Use another --size."
        ) from error
    if architecture.head == "linear" and (name in NETWORKS or (factory and _are_logits(output, classes))):
        return bodies[0]
    try:
        return head_kind(architecture.head).attach(bodies, classes, example, **architecture.code)
    except InputError as error:
        if factory is None or "layer=" not in str(error):
            raise
        raise InputError(
            f"Your network's last layer cannot be replaced. End it in a linear layer with no softmax, or "
            f"give it {classes} outputs and use the linear head."
        ) from error


def _are_logits(output: Any, classes: int) -> bool:
    """Return whether a network's own classifier can stay: it has the classes, and gives no probabilities."""
    scores = scores_of(output)[0]
    return scores.shape[1:] == (classes,) and not (scores.min() >= 0 and abs(scores.sum() - 1) < 1e-4)
