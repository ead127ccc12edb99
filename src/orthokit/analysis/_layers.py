"""The figures that sum up each layer of a model."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from orthokit._core.errors import InputError
from orthokit._core.hardware import to_float64
from orthokit._core.isolation import device_of, observing
from orthokit.analysis._norm import operator_norm
from orthokit.analysis._spectrum import periodic_values
from orthokit.operators import (
    Action,
    Layer,
    check_weights,
    checked_geometry,
    named_layers,
    run,
    weight_problem,
    with_guessed_example,
)
from orthokit.penalties import orthogonality_error

_QUANTILES = 257
_GLANCE_LAYERS, _GLANCE_POSITIONS = 8, 6


@dataclass(frozen=True)
class LayerSummary:
    """One layer at the size of its input. A layer that cannot be measured has only the reason."""

    name: str
    shape: tuple[int, ...]
    input_size: tuple[int, ...] = ()
    norm: float | None = None
    """The largest singular value, with the layer's own padding."""
    condition: float | None = None
    """The largest periodic singular value over the smallest. Those that the shape makes zero do not count."""
    stable_rank: float | None = None
    """The mean squared singular value over the largest: 1 for an orthogonal layer, near 0 for rank one."""
    orthogonality_error: float | None = None
    filter_similarity: float | None = None
    spectrum: Tensor | None = field(default=None, repr=False)
    """257 evenly spaced singular values, from the largest to the smallest."""
    skipped: str | None = None


def summarise_layers(model: nn.Module, example: Any = None, *, glance: bool = False) -> list[LayerSummary]:
    """Measure every Linear, Conv and ConvTranspose layer, at the input sizes that one forward pass shows.

    A ``glance`` takes only eight layers, and reads their spectra and norms from a coarse periodic grid.
    """
    sizes, layers = layer_inputs(model, example), list(named_layers(model).items())
    if glance and len(layers) > _GLANCE_LAYERS:
        layers = [
            layers[round(index * (len(layers) - 1) / (_GLANCE_LAYERS - 1))] for index in range(_GLANCE_LAYERS)
        ]
    with observing(model):
        return [_summary(name or "(model)", layer, sizes.get(layer), glance) for name, layer in layers]


def layer_inputs(model: nn.Module, example: Any = None) -> dict[nn.Module, tuple[int, ...]]:
    """Return the spatial size of each convolution's first input. An image model needs no example."""
    check_weights(model, finite=False)
    sizes: dict[nn.Module, tuple[int, ...]] = {}

    def note(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = args[0] if args else next(iter(kwargs.values()))
        sizes.setdefault(layer, tuple(inputs.shape[-len(layer.kernel_size) :]))

    def attempt(inputs: Any) -> None:
        sizes.clear()
        run(model, inputs)

    convolutions = [layer for layer in named_layers(model).values() if not isinstance(layer, nn.Linear)]
    with observing(model), ExitStack() as hooks:
        for layer in convolutions:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        if example is not None:
            attempt(example.to(device_of(model)) if isinstance(example, Tensor) else example)
        elif convolutions:
            with_guessed_example(model, attempt)
    return sizes


@torch.no_grad()
def filter_similarity(layer: nn.Module) -> float | None:
    """Return the mean absolute cosine between filters that read the same channels, if any two do.

    >>> layer = nn.Linear(2, 2)
    >>> layer.weight.data = torch.tensor([[1.0, 0], [-3, 4]])
    >>> round(filter_similarity(layer), 4)
    0.6
    """
    geometry = checked_geometry(layer)
    check_weights(layer)
    groups, count = geometry.groups, geometry.outputs
    if count < 2:
        return None
    filters = normalize(layer.weight.float().reshape(groups, count, -1), dim=2)  # type: ignore[operator]
    # In bands, because an output layer may have a hundred thousand rows.
    total = sum(to_float64((band @ filters.mT).abs()).sum() for band in filters.split(256, 1))
    return max(0.0, float(total - to_float64(filters.square().sum())) / (groups * count * (count - 1)))


def _summary(name: str, layer: Layer, size: tuple[int, ...] | None, glance: bool) -> LayerSummary:
    shape, size = tuple(layer.weight.shape), () if isinstance(layer, nn.Linear) else size
    if size is None or (problem := weight_problem(layer)):
        return LayerSummary(name, shape, skipped="it did not run" if size is None else problem)
    try:
        action = Action(layer, size)
        if glance and size:
            strides = action.layer.stride
            action.size = tuple(
                min(n, _GLANCE_POSITIONS * step) for n, step in zip(size, strides, strict=True)
            )
        values, _ = periodic_values(action)
        largest = values[0].item()
        norm = largest if glance or not size else operator_norm(layer, size).item()
    except InputError as error:
        return LayerSummary(name, shape, size, skipped=str(error))
    return LayerSummary(
        name,
        shape,
        size,
        norm,
        condition=(largest / values[-1]).nan_to_num(torch.inf, torch.inf).item(),
        stable_rank=values.square().mean().item() / largest**2 if largest else 0.0,
        orthogonality_error=orthogonality_error(layer).item(),
        filter_similarity=filter_similarity(layer),
        spectrum=values[torch.linspace(0, len(values) - 1, _QUANTILES, dtype=torch.float64).round().long()],
    )
