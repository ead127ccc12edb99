"""Inspecting a model, however it is named: a module, a run, a function in a file, or a zoo name."""

import dataclasses
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orthokit._core.errors import InputError
from orthokit._core.hardware import is_out_of_memory
from orthokit._core.isolation import device_of, seeded
from orthokit.data import Source, open_source, whole_split
from orthokit.inference import Classifier, Loader
from orthokit.inspection._inspection import Inspection, Samples, inspect_model
from orthokit.models import NETWORKS, Shape, model_factory, names_code, zoo_entry, zoo_model

Target = nn.Module | Classifier | str | PathLike[str]


def inspect(
    model: Target,
    example: Any = None,
    *,
    data: Any = None,
    against: Target | None = None,
    pretrained: bool = True,
    bound: bool = True,
) -> Inspection:
    """Measure each layer's spectrum, norm, condition, stable rank, orthogonality and filter similarity.

    Args:
        model: A module, a run, a timm or torchvision name, or ``file.py:function``, which builds one.
        example: A batch for one forward pass, which shows each layer's input size. Or just its side in
            pixels. Image models need none.
        data: For a module, an ``(inputs, labels)`` pair or a loader that does not shuffle. For a run,
            anything that :func:`train` takes, of which the training images are used.
        against: A second model, to show beside the first.
        pretrained: Whether a named model gets its published weights.
        bound: Whether to compute the whole model's Lipschitz bound, which can take as long as all the rest.

    >>> from orthokit.init import orthogonal_
    >>> layer = inspect(orthogonal_(nn.Conv2d(4, 4, 3)), torch.zeros(1, 4, 8, 8)).layers[0]
    >>> round(layer.condition, 4), round(layer.stable_rank, 4)
    (1.0, 1.0)
    """
    first = _inspect_one(model, example, data, pretrained, bound)
    if against is None:
        return first
    second = _inspect_one(against, example, data, pretrained, bound)
    if first.name == second.name:
        first, second = (
            dataclasses.replace(one, name=f"{one.name} {n}") for n, one in ((1, first), (2, second))
        )
    return dataclasses.replace(first, against=second)


def _inspect_one(target: Target, example: Any, data: Any, pretrained: bool, bound: bool) -> Inspection:
    if (
        isinstance(target, str | PathLike)
        and Path(target).expanduser().exists()
        and Path(target).suffix != ".py"
    ):
        target = Classifier(target)
    if isinstance(target, Classifier):
        model, name = target.model, target.path.resolve().parent.name
        own = torch.zeros(1, *target.spec.architecture.input_shape, device=device_of(model))
        samples = None if data is None else _training_samples(target, data)
        return inspect_model(
            model, name, own if example is None else _batch(example, model), samples, bound=bound
        )
    if isinstance(data, str | PathLike | Source):
        raise InputError(
            "--data needs a run, which knows its classes. A module takes an (inputs, labels) pair."
        )
    name = type(target).__name__ if isinstance(target, nn.Module) else Path(target).name
    with seeded(0, torch.device("cpu")):
        model = target if isinstance(target, nn.Module) else _build(str(target), pretrained)
    example = 32 if example is None and name in NETWORKS else example
    try:
        return inspect_model(
            model, name, _batch(example, model), None if data is None else Samples(data), bound=bound
        )
    except (RuntimeError, AssertionError) as error:
        if not isinstance(example, int) or is_out_of_memory(error):
            raise
        raise InputError(f"{name} cannot take an input of side {example}. Use another --size.") from error


def _build(name: str, pretrained: bool) -> nn.Module:
    if names_code(name):
        return model_factory(name)()
    if Path(name).parent != Path():
        raise InputError(f"{name} is not a run. Give a run's folder, a model's name, or file.py:function.")
    if name in NETWORKS:
        return NETWORKS[name](Shape(3, 32, 10))
    return zoo_model(name, pretrained=pretrained and zoo_entry(name).has_weights)


def _batch(example: Any, model: nn.Module) -> Any:
    """Make a batch from the side of an input."""
    if not isinstance(example, int):
        return example
    stem = next((layer for layer in model.modules() if isinstance(layer, nn.modules.conv._ConvNd)), None)
    if stem is None or example < 1 or not example ** len(stem.kernel_size) <= 2**26:
        raise InputError(
            f"--size {example} needs a model with convolutions, and from 1 to {2**26:,} positions."
        )
    return stem.weight.new_zeros(1, stem.in_channels, *[example] * len(stem.kernel_size))


def _training_samples(classifier: Classifier, data: Any) -> Samples:
    source = open_source(data).spelt_as(classifier.classes)
    split = whole_split(
        source, "train" if "train" in source.parts else next(iter(source.parts)), classifier.spec.pixels
    )
    split = dataclasses.replace(split, labels=classifier.label_indices(source, split.labels.numpy()))
    loader = Loader(split, classifier.normaliser)
    return Samples(loader, classifier.classes, split.origins.tolist(), split.pixels)
