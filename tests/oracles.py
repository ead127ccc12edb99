"""The dense matrix of a layer, and random layers to hold against it."""

import math

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

CONVOLVE = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def dense_matrix(layer, weight=None, sizes=None):
    """Return the layer's matrix on a periodic input, by default too large to wrap, and its positions."""
    weight = layer.weight if weight is None else weight
    if isinstance(layer, nn.Linear):
        return weight, 1
    extents = [(size - 1) * step + 1 for size, step in zip(layer.kernel_size, layer.dilation, strict=True)]
    sizes = sizes or [
        math.ceil((2 * extent - 1) / step) * step for extent, step in zip(extents, layer.stride, strict=True)
    ]
    channels = weight.shape[1] * layer.groups
    basis = torch.eye(channels * math.prod(sizes), dtype=weight.dtype).view(-1, channels, *sizes)
    wrapped = basis
    for axis, (size, extent) in enumerate(zip(sizes, extents, strict=True), 2):
        wrapped = wrapped.index_select(axis, torch.arange(size + extent - 1) % size)
    images = CONVOLVE[len(sizes)](wrapped, weight, None, layer.stride, 0, layer.dilation, layer.groups)
    return images.flatten(1).T, images.shape[2:].numel()


def dense_error(layer):
    """Return ‖A·Aᵀ − I‖² per position, less what no kernel of this shape could remove."""
    matrix, positions = dense_matrix(layer, layer.weight.double())
    generic, _ = dense_matrix(layer, torch.randn(layer.weight.shape, dtype=torch.float64))
    floor = len(matrix) - torch.linalg.matrix_rank(generic)
    return ((matrix @ matrix.T - torch.eye(len(matrix))).square().sum() - floor) / positions


@st.composite
def layers(draw):
    """Draw a float64 layer of any kind and geometry that is small enough for a dense matrix."""
    torch.manual_seed(draw(st.integers(0, 99)))
    axes = draw(st.integers(0, 3))
    inputs, outputs = draw(st.integers(1, 3)), draw(st.integers(1, 7))
    if axes == 0:
        return nn.Linear(inputs * 2, outputs).double()
    groups = draw(st.integers(1, 2))

    def sizes(*largest):
        return draw(st.tuples(*[st.integers(1, largest[axes - 1])] * axes))

    transposed = draw(st.booleans())
    channels = (outputs * groups, inputs * groups) if transposed else (inputs * groups, outputs * groups)
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    return kind(*channels, sizes(9, 4, 2), sizes(5, 3, 2), dilation=sizes(4, 2, 2), groups=groups).double()
