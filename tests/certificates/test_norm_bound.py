import math

import pytest
import torch
from hypothesis import given, settings
from padded_layers import dense_norm, padded_layers
from timm.layers import Conv2dSame
from torch import nn

from orthokit._core.errors import InputError
from orthokit.analysis import singular_values
from orthokit.certificates import _convolution, lipschitz_bound, norm_bound
from orthokit.init import orthogonal_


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


@pytest.mark.parametrize("seed", range(4))
def test_skipping_frequencies_by_a_factorisation_keeps_the_largest(seed, monkeypatch):
    monkeypatch.setattr(_convolution, "_BAND_ENTRIES", 1)  # As for a wide layer: one frequency at a time.
    torch.manual_seed(seed)
    layer = nn.Conv2d(6, 4, 3, padding=1, groups=2, padding_mode="circular").double()
    norm = dense_norm(layer, torch.zeros(1, 6, 7, 8).double())
    assert norm <= norm_bound(layer, (7, 8)) <= norm * (1 + 1e-9)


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
