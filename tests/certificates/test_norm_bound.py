import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracles import layers
from timm.layers import Conv2dSame
from torch import nn

from orthokit._core.errors import InputError
from orthokit.analysis import singular_values
from orthokit.certificates import lipschitz_bound, norm_bound
from orthokit.init import orthogonal_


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


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=150)
@given(case=padded_layers())
def test_no_bound_is_below_the_dense_matrixs_norm(case):
    layer, example = case
    norm = dense_norm(layer, example) * (1 - 1e-14)
    assert norm_bound(layer, example.shape[2:]) >= norm
    if norm:
        assert lipschitz_bound(layer, example) >= norm


@pytest.mark.parametrize("seed", range(12))
def test_a_large_input_is_bounded_closely_from_a_few_frequencies(seed):
    torch.manual_seed(seed)
    kind, kernel, size = [(nn.Conv1d, 11, 5000), (nn.Conv2d, (3, 5), 224), (nn.Conv3d, 2, 40)][seed % 3]
    layer = kind(2, 3, kernel, stride=1 + seed // 9).double()
    periodic = singular_values(layer, size)[0]
    assert periodic <= norm_bound(layer, size) <= 1.01 * periodic


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(16, 16, 3, padding=1),
        nn.Conv2d(16, 16, 3, padding=2, dilation=2, padding_mode="circular"),
        nn.Conv2d(3, 32, 4, 2, 1, padding_mode="circular"),
        nn.ConvTranspose2d(8, 4, 5, 2, groups=2),
        Conv2dSame(4, 16, 3, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [6, 224])
def test_an_orthogonal_layer_has_a_bound_of_one(layer, size):
    orthogonal_(layer)
    assert norm_bound(layer, size) == pytest.approx(1, abs=1e-5)
    assert lipschitz_bound(layer, torch.zeros(1, layer.in_channels, 6, 6)) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
def test_extreme_weights_neither_overflow_nor_vanish(scale):
    layer = nn.Linear(2, 1).double()
    layer.weight.data.fill_(scale)
    assert math.sqrt(2) * scale <= norm_bound(layer) <= 1.42 * scale


def test_mistakes_are_refused():
    with pytest.raises(InputError, match="cannot take an input"):
        norm_bound(nn.Conv2d(1, 1, 5), 3)
    with pytest.raises(InputError, match="Expected a Linear"):
        norm_bound(nn.ReLU())
