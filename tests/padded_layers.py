"""Random layers with every kind of padding, and their norms from the dense matrix."""

import torch
from hypothesis import assume
from hypothesis import strategies as st
from oracles import layers
from torch import nn


@st.composite
def padded_layers(draw):
    """Draw a layer with any padding, and an input that it can take."""
    layer = draw(layers())
    if isinstance(layer, nn.Linear):
        return layer, torch.zeros(1, layer.in_features).double()
    axes = len(layer.stride)
    size = draw(st.tuples(*[st.integers(1, (40, 8, 4)[axes - 1])] * axes))
    options = {"padding": draw(st.tuples(*[st.integers(0, (9, 3, 2)[axes - 1])] * axes))}
    if layer.transposed:
        options["output_padding"] = [draw(st.integers(0, step - 1)) for step in layer.stride]
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "circular", "reflect", "replicate"]))
        if max(layer.stride) == 1 and draw(st.booleans()):
            options["padding"] = "same"
    options |= {name: getattr(layer, name) for name in ("kernel_size", "stride", "dilation", "groups")}
    layer = type(layer)(layer.in_channels, layer.out_channels, **options).double()
    if draw(st.booleans()):
        layer.weight.data.abs_()  # Repeated inputs then add up, which is the worst case.
    example = torch.zeros(1, layer.in_channels, *size).double()
    try:
        assume(layer(example).numel())
    except RuntimeError:
        assume(False)
    return layer, example


@torch.no_grad()
def dense_norm(layer, example):
    basis = torch.eye(example.numel(), dtype=example.dtype).view(-1, *example.shape[1:])
    return torch.linalg.matrix_norm((layer(basis) - layer(example)).flatten(1), 2).item()
