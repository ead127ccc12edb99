"""Upper bounds on how far a layer or a model can stretch a change of its input."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of
from orthokit.certificates._convolution import Axis, convolution_bound
from orthokit.certificates._trace import trace
from orthokit.heads import to_linear
from orthokit.operators import Action, HeadModule, Size, has_own_forward


def norm_bound(layer: nn.Module, input_size: Size = ()) -> float:
    """Return a number that is never below the layer's spectral norm, with its own padding.

    ``input_size`` is the spatial size. Zero padding costs nothing, and nor does circular padding that
    keeps the size, so an orthogonal layer gives 1. Other padding repeats inputs, which multiplies the
    bound by the root of the most times that one appears.

    >>> layer = nn.Conv1d(1, 1, 2, padding=1)
    >>> layer.weight.data = torch.tensor([[[1.0, -1]]])
    >>> round(norm_bound(layer, 100), 3)
    2.0
    """
    action = Action(layer, input_size)
    action.output_count()  # Refuses a size that the layer cannot take.
    if has_own_forward(layer):  # It may pad in any way.
        return lipschitz_bound(layer, action.weight.new_zeros(1, *action.input_shape))
    padded = [_padded_axis(layer, index, size) for index, size in enumerate(action.size)]
    bound = convolution_bound(action.weight, action.geometry.groups, [axis for axis, _ in padded])
    return bound * math.sqrt(math.prod(repeats for _, repeats in padded))


def lipschitz_bound(model: nn.Module, example: Tensor) -> float:
    """Return an ``L`` with ``‖model(a) − model(b)‖ ≤ L·‖a − b‖`` for all inputs shaped like the example's.

    ``example`` is a batch, and its values do not matter. The model is traced in evaluation mode, with code
    heads as :func:`to_linear` makes them. An operation with no bound raises an ``InputError`` that names it.

    >>> model = nn.Sequential(nn.AvgPool2d(2), nn.Sigmoid())
    >>> round(lipschitz_bound(model, torch.zeros(1, 3, 8, 8)), 6)
    0.125
    """
    check_batch(example)
    graph, outputs = trace(with_linear_heads(model), example[0].to(device_of(model)), _tensors_of)
    return graph.bound(outputs).lipschitz


def with_linear_heads(model: nn.Module) -> nn.Module:
    """Return the model, or a copy with plain heads if it has others."""
    return to_linear(model) if any(isinstance(part, HeadModule) for part in model.modules()) else model


def check_batch(inputs: Any) -> None:
    """Raise unless this is a batch of finite floats."""
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.ndim > 1 and inputs.numel()):
        given = (
            f"{inputs.dtype} of shape {list(inputs.shape)}" if isinstance(inputs, Tensor) else type(inputs)
        )
        raise InputError(f"Expected a tensor of floats with a sample in each row, not {given}.")
    if not inputs.isfinite().all():
        raise InputError("The inputs hold NaN or infinity.")


def _padded_axis(layer: Any, index: int, size: int) -> tuple[Axis, int]:
    """Return an axis with its padding, and the most times that one input appears on it."""
    axis = Axis(size, layer.kernel_size[index], layer.stride[index], layer.dilation[index])
    if layer.transposed:
        return axis.transposed(), 1
    sides = layer._reversed_padding_repeated_twice[2 * (len(layer.stride) - 1 - index) :][:2]
    padded = axis._replace(length=size + sum(sides))
    if layer.padding_mode == "zeros":
        return padded, 1
    if layer.padding_mode == "circular" and padded.wraps_at(size):
        return axis, 1
    sources = pad(
        torch.arange(size, dtype=torch.float64, device="cpu")[None, None], sides, layer.padding_mode
    )
    return padded, int(sources.flatten().long().bincount().max())


def _tensors_of(output: Any) -> list[Tensor]:
    parts = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    return [part for part in parts if isinstance(part, Tensor)]
