"""What a run will do, with nothing left open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orthokit.data import Augmentation, Normaliser, PixelFormat
from orthokit.models import Architecture


@dataclass(frozen=True)
class ModelSpec:
    """All that a model file needs beside its weights."""

    classes: list[str]
    architecture: Architecture
    pixels: PixelFormat
    mean: list[float]
    std: list[float]
    views: int
    certify: float | None = None
    """The radius that the model was trained to certify."""
    temperature: float = 1.0
    heads: Sequence[str] = ()
    """The names of the modules whose input is an image's features, once they are known."""

    def normaliser(self) -> Normaliser:
        """Return the step from pixels to the model's input."""
        return Normaliser(
            self.mean, self.std, self.architecture.input_shape[1:], self.architecture.channels_last
        )


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The resolved options, under the same names."""

    settings: Mapping[str, Any]
    """The options that would repeat this run, on any machine."""
    spec: ModelSpec
    pretrained: bool
    init: str
    penalty: Mapping[str, Any] | None
    """The arguments of ``OrthogonalityPenalty``."""
    optimizer: str
    epochs: int
    batch_size: int
    lr: float
    schedule: str
    momentum: float
    weight_decay: float
    augmentation: Augmentation
    augment: str | None
    keep: str
    seed: int
    precision: str
    graph: bool
    compile: bool
    progress: bool
