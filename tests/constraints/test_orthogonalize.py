import copy

import pytest
import torch
from hypothesis import given
from oracles import dense_matrix, layers
from torch import nn
from torch.testing import assert_close

from orthokit import InputError, OrthogonalConstraint, orthogonalize_, singular_values
from orthokit.init import orthogonal_


def cosine(first, second):
    return torch.cosine_similarity(first.flatten(), second.flatten(), 0).item()


@given(layer=layers())
def test_every_singular_value_of_the_dense_matrix_becomes_one(layer):
    rank = torch.linalg.matrix_rank(dense_matrix(layer)[0])
    values = torch.linalg.svdvals(dense_matrix(orthogonalize_(layer))[0])
    assert (values[:rank] - 1).abs().max() <= 1e-3


def test_a_matrix_becomes_its_polar_factor():
    layer = nn.Linear(9, 5)
    weight = layer.weight.detach().double()
    values, vectors = torch.linalg.eigh(weight @ weight.T)
    assert_close(orthogonalize_(layer).weight, (vectors * values.rsqrt() @ vectors.T @ weight).float())


@pytest.mark.parametrize("tolerance", [1e-2, 1e-4])
@pytest.mark.parametrize("settings", [(8, 8, 3), (4, 16, 3, 2), (3, 20, 4, 2)])
def test_a_nearly_orthogonal_layer_moves_no_farther_than_it_strayed(settings, tolerance):
    layer = orthogonal_(nn.Conv2d(*settings))
    noise = 0.003 * torch.randn_like(layer.weight)
    strayed = layer.weight.data.add_(noise).clone()
    orthogonalize_(layer, tolerance)
    assert (layer.weight - strayed).norm() < noise.norm()
    assert (singular_values(layer, 46) - 1).abs().max() <= tolerance
    once = layer.weight.detach().clone()
    assert torch.equal(orthogonalize_(layer, 2 * tolerance).weight, once)


@pytest.mark.parametrize(("settings", "least"), [((16, 16, 3), 0.55), ((3, 64, 7, 2), 0.75)])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_random_kernel_of_any_scale_keeps_much_of_its_direction(settings, least, scale):
    layer = nn.Conv2d(*settings)
    before = layer.weight.detach().clone()
    layer.weight.data *= scale
    assert cosine(orthogonalize_(layer).weight, before) > least


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dead_filters_and_a_weight_of_zeros_are_filled(dtype):
    model = nn.Sequential(nn.Conv2d(8, 4, 3), nn.Conv2d(4, 4, 3)).to(dtype)
    model[0].weight.data[:2] = 0
    model[1].weight.data.zero_()
    for layer in orthogonalize_(model, 0.02, layers="all").float():
        assert (singular_values(layer, 9) - 1).abs().max() <= 0.02


def test_the_constraint_takes_the_result_and_the_rest_is_left():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 3))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu"):
        OrthogonalConstraint(orthogonalize_(model.to(memory_format=torch.channels_last)))
    assert [name for name, value in model.state_dict().items() if not value.equal(before[name])] == [
        "0.weight"
    ]
    assert torch.equal(state, torch.get_rng_state())


def test_a_mistake_changes_no_weight():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    before = model[0].weight.detach().clone()
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        orthogonalize_(model, layers="all")
    assert torch.equal(model[0].weight, before)
    with pytest.raises(InputError, match=r"bfloat16 weights, tolerance must be from 0\.016"):
        orthogonalize_(model[0].bfloat16())
