import math

import pytest
import timm
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from oracles import dense_matrix, layers
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit.analysis import _norm


def jacobian(layer, size):
    """The layer's matrix, from its own forward pass."""
    shape = (layer.in_channels, *size) if size else (layer.in_features,)
    basis = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
    with torch.no_grad():
        return (layer(basis) - layer(0 * basis[:1])).flatten(1).T


@st.composite
def padded_layers(draw):
    layer = draw(layers())
    if isinstance(layer, nn.Linear):
        return layer, ()
    axes = len(layer.kernel_size)
    settings = {name: getattr(layer, name) for name in ("kernel_size", "stride", "dilation", "groups")}
    settings["padding"] = draw(st.tuples(*[st.integers(0, 2)] * axes))
    if layer.transposed:
        settings["output_padding"] = [draw(st.integers(0, step - 1)) for step in layer.stride]
    else:
        settings["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
        if max(layer.stride) == 1 and draw(st.booleans()):
            settings["padding"] = "same"
    extents = [(k - 1) * r + 1 for k, r in zip(layer.kernel_size, layer.dilation, strict=True)]
    size = tuple(max(5 if layer.transposed else 3, n) + draw(st.integers(0, 6 // axes**2)) for n in extents)
    return type(layer)(layer.in_channels, layer.out_channels, **settings).double(), size


@given(layer=layers(), data=st.data())
def test_the_periodic_spectrum_is_the_dense_matrixs(layer, data):
    axes = getattr(layer, "stride", ())
    size = [data.draw(st.integers(1, 12 // len(axes))) for _ in axes]
    whole = [n * s if layer.transposed else math.ceil(n / s) * s for n, s in zip(size, axes, strict=True)]
    assume(math.prod(whole) <= 200)
    expected = torch.linalg.svdvals(dense_matrix(layer, sizes=whole)[0].detach())
    assert_close(ok.singular_values(layer, size), expected, rtol=0, atol=1e-10 * expected[0].item())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(case=padded_layers())
def test_every_padding_mode_matches_the_layers_own_forward_pass(case):
    layer, size = case
    matrix = jacobian(layer, size)
    expected = torch.linalg.svdvals(matrix)
    assert_close(ok.dense_matrix(layer, size), matrix)
    assert_close(
        ok.singular_values(layer, size, exact=True), expected, rtol=0, atol=1e-10 * expected[0].item()
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_norm, "_DENSE_ENTRIES", 0)
        assert_close(ok.operator_norm(layer, size), expected[0], rtol=1e-3, atol=0)
        assert_close(ok.operator_norm(layer, size, tolerance=1e-10), expected[0], rtol=1e-8, atol=0)


def test_small_values_are_right_and_those_below_the_precision_are_zero():
    layer, wanted = nn.Conv1d(4, 4, 3).double(), torch.tensor([1, 1e-6, 1e-12, 0], dtype=torch.float64)
    left, right = (torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q for _ in range(2))
    nn.init.zeros_(layer.weight).data[..., 2] = left * wanted @ right
    assert_close(ok.singular_values(layer, 5), wanted.repeat_interleave(5), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(3, 8, 7, 2, 3),
        nn.Conv2d(4, 4, (7, 1), padding=(3, 0)),
        nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="replicate"),
        timm.layers.Conv2dSame(3, 4, 3, 2),
        nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 4, 3)).eval(),
    ],
    ids=str,
)
def test_norms_that_other_tools_get_wrong(layer):
    with torch.inference_mode():
        found = ok.operator_norm(layer.float(), (16, 16))
    assert found.item() == pytest.approx(
        torch.linalg.matrix_norm(jacobian(layer.double(), (16, 16)), 2).item(), 1e-3
    )


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_norm_at_any_size_and_scale(scale):
    layer = nn.Conv1d(1, 1, 3, padding=1)
    layer.weight.data = scale * torch.tensor([[[-1.0, 2, -1]]])
    for size in (300, 10**12):
        exact = scale * (2 + 2 * math.cos(math.pi / (size + 1)))
        assert ok.operator_norm(layer, size).item() == pytest.approx(exact, rel=1e-3, abs=0)


def test_a_request_too_large_is_refused_with_its_size():
    layer = nn.Conv2d(64, 64, 3, padding=1)
    with pytest.raises(ok.InputError, match=r"3,211,264×3,211,264 matrix .* GiB"):
        ok.dense_matrix(layer, 224)
    with pytest.raises(ok.InputError, match="6,400,000,000 singular values"):
        ok.singular_values(layer, 10_000)
    with pytest.raises(ok.InputError, match="2 spatial lengths"):
        ok.operator_norm(layer, (64, 32, 32))
