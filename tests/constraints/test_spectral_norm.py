import copy

import pytest
import torch
from hypothesis import assume, given, settings
from padded_layers import dense_norm, padded_layers
from timm.layers import Conv2dSame
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from orthokit import InputError, spectral_norm


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=30)
@given(case=padded_layers())
def test_the_dense_matrix_has_a_norm_of_one(case):
    layer, example = case
    assume(dense_norm(layer, example))
    assert 1 - 1e-12 <= dense_norm(spectral_norm(layer, example.shape[2:]).eval(), example) < 1.02


def test_torchs_own_leaves_a_convolution_far_above_one():
    example = torch.zeros(1, 4, 8, 8)
    assert dense_norm(parametrizations.spectral_norm(nn.Conv2d(4, 4, 3, padding=1)), example) > 1.3


def test_the_gradient_is_that_of_dividing_by_the_dense_norm():
    layer = nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect", bias=False).double()
    plain, inputs = copy.deepcopy(layer), torch.randn(5, 2, 4).double()
    norm = torch.linalg.matrix_norm(plain(torch.eye(8).double().view(8, 2, 4)).flatten(1), 2)
    (2 * plain(inputs) / norm).sum().backward()
    spectral_norm(layer, 4, n_power_iterations=100)
    (layer(inputs) + layer(inputs)).sum().backward()  # Two passes before one backward pass, as in a GAN.
    assert_close(layer.parametrizations.weight.original.grad, plain.weight.grad)


def test_the_estimate_follows_training_from_a_weight_of_zeros():
    layer = nn.Conv2d(3, 3, 3, padding=1)
    nn.init.zeros_(layer.weight)
    optimizer = torch.optim.Adam(spectral_norm(layer, 6).parameters(), 0.01)
    layer.weight = torch.randn(3, 3, 3, 3)
    inputs = torch.randn(16, 3, 6, 6)
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            (layer(inputs) - 5 * inputs).square().mean().backward()
        optimizer.step()
    assert dense_norm(layer.eval(), torch.zeros(1, 3, 6, 6)) == pytest.approx(1, abs=0.1)


def test_it_saves_copies_and_comes_off_as_any_parametrisation():
    state = torch.get_rng_state()
    layer, other = (spectral_norm(nn.Conv2d(2, 2, 3), 5) for _ in range(2))
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3)
    assert torch.equal(after, torch.get_rng_state())
    with torch.inference_mode():
        assert layer(torch.ones(1, 2, 9, 9)).isfinite().all()
    other.load_state_dict(layer.state_dict())
    weight = copy.deepcopy(layer).eval().weight
    assert torch.equal(parametrize.remove_parametrizations(other.eval(), "weight").weight, weight)


def test_mistakes_are_refused():
    with pytest.raises(InputError, match="input_size must be"):
        spectral_norm(nn.Conv2d(1, 1, 3))
    with pytest.raises(InputError, match="own forward pass"):
        spectral_norm(Conv2dSame(1, 1, 3), 8)
