import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import dense_error, dense_matrix, layers
from torch import nn

import orthokit as ok


@given(layer=layers(), spread=st.booleans())
def test_the_dense_matrix_is_orthogonal(layer, spread):
    assert dense_error(ok.init.orthogonal_(layer, spread=spread)).abs() < 1e-12


def test_a_square_convolution_has_equal_singular_values_and_uses_its_window():
    layer = ok.init.orthogonal_(nn.Conv2d(16, 16, 3), gain=2.0)
    values = torch.linalg.svdvals(dense_matrix(layer)[0].detach())
    torch.testing.assert_close(values, torch.full_like(values, 2))
    assert layer.weight.abs().sum((0, 1)).min() > 1


def test_without_spread_only_the_centre_is_used():
    used = ok.init.orthogonal_(nn.Conv1d(4, 4, 5), spread=False).weight.any(0).any(0)
    assert used.tolist() == [False, False, True, False, False]


def test_it_reaches_every_layer_that_the_penalty_takes():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3))
    model = ok.init.orthogonal_(nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), normed))
    errors = [row.error for row in ok.OrthogonalityPenalty(model, layers="all").report()]
    assert len(errors) == 5
    assert max(errors) < 1e-9


def test_a_parametrisation_that_cannot_follow_is_refused_and_all_is_undone():
    parametrizations = nn.utils.parametrizations
    layers = parametrizations.weight_norm(nn.Conv2d(4, 4, 3)), parametrizations.orthogonal(nn.Conv2d(4, 4, 3))
    before = [layer.weight.clone() for layer in layers]
    with pytest.raises(ok.InputError, match="cannot represent"):
        ok.init.orthogonal_(nn.Sequential(*layers))
    torch.testing.assert_close([layer.weight for layer in layers], before)
