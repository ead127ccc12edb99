from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from oracles import dense_error, dense_matrix, layers
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit._core.registry import PENALTIES
from orthokit.operators import Geometry
from orthokit.penalties import _evaluate, _fourier, _products, _toom_cook
from orthokit.penalties._autograd import total_error

EXACT = {"rtol": 1e-10, "atol": 1e-10}


def with_gradient(value, *weights):
    return value, *torch.autograd.grad(value, weights)


def direct(layer):
    weight, stride = layer.weight.double(), layer.stride[0]
    products = torch.conv2d(weight, weight, stride=stride, padding=(weight.shape[-1] - 1) // stride * stride)
    centre = products.shape[-1] // 2
    products[:, :, centre, centre] -= torch.eye(len(weight))
    return products.square().sum()


@settings(max_examples=200)
@given(layer=layers())
def test_value_and_gradient_match_the_dense_matrix(layer):
    ours = with_gradient(ok.orthogonality_error(layer), layer.weight)
    assert_close(ours, with_gradient(dense_error(layer), layer.weight), **EXACT)


@given(layer=layers())
def test_the_fft_that_very_large_kernels_take_matches_the_dense_matrix(layer):
    with mock.patch.object(_fourier, "LARGEST_DFT_MATRIX", 0):
        ours = with_gradient(ok.orthogonality_error(layer), layer.weight)
    assert_close(ours, with_gradient(dense_error(layer), layer.weight), **EXACT)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "shape",
    [
        *[(8, 8, 3), (4, 10, 3), (10, 4, 3), (6, 6, (1, 3)), (4, 6, (3, 2))],
        *[(4, 8, 3, 2), (8, 4, 3, 2), (2, 20, 3, 2), (4, 6, 3, (1, 2)), (4, 6, 3, (3, 1)), (2, 4, 4, 2)],
        *[(2, 4, 5, 2), (4, 4, 3, (3, 2)), (4, 4, 3, (2, 4))],
    ],
    ids=str,
)
def test_toom_cook_is_the_same_error_in_float32_and_float64_does_not_use_it(
    monkeypatch, shape, memory_format
):
    monkeypatch.setattr(_toom_cook, "_FEWEST_CHANNELS", 1)
    monkeypatch.setattr(_toom_cook, "multiply", products := mock.Mock(wraps=_products.multiply))
    monkeypatch.setattr(_evaluate, "_plan", _evaluate._plan.__wrapped__)
    model = nn.Sequential(*(nn.Conv2d(*shape, groups=2) for _ in range(2))).to(memory_format=memory_format)
    weights, penalty = [layer.weight for layer in model], ok.OrthogonalityPenalty(model, 1.0, layers="all")
    ours = with_gradient(penalty(), *weights)
    assert products.called
    assert [gradient.stride() for gradient in ours[1:]] == [weight.stride() for weight in weights]
    products.reset_mock()
    model.double()
    expected = with_gradient(sum(map(dense_error, model)), *weights)
    assert_close(ours, expected, rtol=1e-5, atol=2e-5, check_dtype=False)
    assert_close(with_gradient(penalty(), *weights), expected, **EXACT)
    assert not products.called


@pytest.mark.parametrize(("kind", "stride"), [(nn.Conv1d, 1), (nn.Conv1d, 2), (nn.ConvTranspose2d, 2)])
def test_other_wide_layers_agree_in_float32_and_float64(kind, stride):
    layer = kind(64, 70, 3, stride)
    single = with_gradient(ok.orthogonality_error(layer), layer.weight)
    double = with_gradient(ok.orthogonality_error(layer.double()), layer.weight)
    assert_close(single, double, rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize(("stride", "count"), [(1, 38), (2, 26)])
def test_a_wide_3x3_layer_takes_few_products_and_still_sees_orthogonality(monkeypatch, stride, count):
    monkeypatch.setattr(_toom_cook, "multiply", products := mock.Mock(wraps=_products.multiply))
    assert 0 <= ok.orthogonality_error(ok.init.orthogonal_(nn.Conv2d(64, 64, 3, stride))) < 1e-9
    assert sum(len(call.args[0]) for call in products.call_args_list) == count


def test_a_retained_graph_gives_the_same_gradient_again():
    layer = nn.Linear(3, 5)
    value = ok.OrthogonalityPenalty(layer, 0.5)()
    for factor in (1, 1, 3):
        (factor * value).backward(retain_graph=True)
    assert_close(layer.weight.grad, 2.5 * torch.autograd.grad(dense_error(layer), layer.weight)[0])


@pytest.mark.parametrize("budget", [1, 5600, 2**24])
@pytest.mark.parametrize("squared", [True, False])
def test_batched_layers_and_banded_frequencies_change_nothing(monkeypatch, budget, squared):
    monkeypatch.setattr(_fourier, "_CPU_BUDGET", budget)
    shapes = [(4, 4, 3), (2, 10, 3, 2), (4, 6, 1), (6, 4, 2, 2)] * 2
    model = nn.Sequential(*(nn.Conv2d(*shape, groups=2) for shape in shapes)).double()
    model[:4].to(memory_format=torch.channels_last)
    weights = [layer.weight for layer in model]
    ours = ok.OrthogonalityPenalty(model, 0.3, layers="all", squared=squared)()
    dense = 0.3 * sum(dense_error(layer) ** (1 if squared else 0.5) for layer in model)
    assert_close(with_gradient(ours, *weights), with_gradient(dense, *weights), **EXACT)


@pytest.mark.parametrize("shape", [(200, 190, 3), (100, 256, 3, 2), (400, 300, 1)])
def test_large_float32_layers_match_the_direct_formula(shape):
    layer = nn.Conv2d(*shape)
    value, gradient = with_gradient(ok.orthogonality_error(layer), layer.weight)
    assert_close((value.double(), gradient), with_gradient(direct(layer), layer.weight), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", ["conv", "kernel", "coherence", "srip", "spectral"])
@pytest.mark.parametrize("squared", [True, False])
def test_gradcheck(kind, squared):
    layer = nn.Conv2d(2, 4, (3, 2), stride=(2, 1), groups=2).double()
    weight = (layer.weight.detach() * torch.tensor([4.0, 1, 4, 1]).view(4, 1, 1, 1)).requires_grad_()
    formula = _evaluate.Formula(kind, squared)
    assert torch.autograd.gradcheck(lambda w: total_error([w], (Geometry.of(layer),), formula), weight)


@pytest.mark.parametrize("shape", [(4, 6, 3), (2, 30, 3)])
def test_rivals_match_their_definitions(shape):
    layer = nn.Conv2d(*shape).double()
    layer.weight.data[0] *= 4
    matrix = layer.weight.flatten(1)
    gram = min(matrix @ matrix.T, matrix.T @ matrix, key=len)
    residual = gram - torch.eye(len(gram))
    definitions = {
        "kernel": residual.square().sum(),
        "coherence": residual.abs().max(),
        "srip": torch.linalg.matrix_norm(residual, 2) ** 2,
        "spectral": torch.linalg.matrix_norm(matrix, 2) ** 2 / 2,
    }
    for kind, expected in definitions.items():
        assert_close(ok.OrthogonalityPenalty(layer, 1.0, kind)(), expected)


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(8, 8, 3, stride=2), nn.Conv2d(32, 32, 3, groups=32), nn.Conv3d(2, 5, 3)], ids=str
)
def test_identity_kernels_score_zero(layer):
    nn.init.dirac_(layer.weight, layer.groups)
    assert ok.orthogonality_error(layer) < 1e-10


@pytest.mark.parametrize("fill", [nn.init.eye_, nn.init.zeros_])
def test_the_root_is_finite_at_orthogonal_and_at_zero_weights(fill):
    layer = nn.Linear(4, 4)
    fill(layer.weight)
    value, gradient = with_gradient(ok.OrthogonalityPenalty(layer, 1.0, squared=False)(), layer.weight)
    assert value == (0 if fill is nn.init.eye_ else 2)
    assert torch.equal(gradient, torch.zeros(4, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_float_type_gives_a_wide_finite_value(dtype):
    layer = nn.Conv2d(64, 512, 3)
    nn.init.normal_(layer.weight, std=0.1)
    layer.to(dtype)
    expected = with_gradient(1e-3 * (direct(layer) - 448), layer.weight)
    value, gradient = with_gradient(ok.OrthogonalityPenalty(layer, 1e-3)(), layer.weight)
    assert value.dtype == torch.promote_types(dtype, torch.float32)
    assert_close((value.double(), gradient), expected, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_the_penalty_little_and_the_error_not_at_all(dtype):
    layer = nn.Conv2d(32, 128, 3)
    nn.init.normal_(layer.weight, std=1.0)
    penalty = ok.OrthogonalityPenalty(layer, 1.0)
    exact, exact_gradient = with_gradient(penalty(), layer.weight)
    with torch.autocast("cpu", dtype):
        value, gradient = with_gradient(penalty(), layer.weight)
        assert ok.orthogonality_error(layer) == exact == penalty.report()[0].error
        assert ok.OrthogonalityPenalty(layer, 1.0, precision="float32")() == exact
    assert 0 < abs(ok.OrthogonalityPenalty(layer, 1.0, precision="bfloat16")() / exact - 1) < 0.01
    assert_close(value, exact, rtol=1e-2, atol=0)
    assert (gradient - exact_gradient).norm() < 0.01 * exact_gradient.norm()


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(6, 3, 3), nn.Conv2d(2, 12, 3, stride=2), nn.Conv1d(2, 5, 4)], ids=str
)
def test_minimising_it_brings_singular_values_to_one(layer):
    layer.reset_parameters()
    optimizer = torch.optim.LBFGS([layer.weight], max_iter=300, line_search_fn="strong_wolfe")
    ok.OrthogonalityPenalty(layer, 1.0).attach(optimizer)
    optimizer.step(lambda: optimizer.zero_grad() or torch.zeros(()))
    values = torch.linalg.svdvals(dense_matrix(layer)[0].detach())
    assert_close(values, torch.ones_like(values), rtol=0, atol=0.01)


def test_a_second_derivative_is_refused_not_dropped():
    layer = nn.Linear(3, 3)
    with pytest.raises(ok.InputError, match="second derivative"):
        torch.autograd.grad(ok.orthogonality_error(layer), layer.weight, create_graph=True)


def test_a_first_call_in_inference_mode_leaves_training_possible():
    layer = nn.Conv1d(2, 2, 13).double()
    with torch.inference_mode():
        ok.orthogonality_error(layer)
    ours = with_gradient(ok.orthogonality_error(layer), layer.weight)
    assert_close(ours, with_gradient(dense_error(layer), layer.weight))


def test_a_new_penalty_takes_one_file_and_one_registration(tmp_path, monkeypatch):
    (tmp_path / "squares.py").write_text(
        "from orthokit.penalties import matrix_penalty\n"
        "@matrix_penalty(default_strength=0.25)\n"
        "def squares(matrices):\n"
        "    return matrices.square().sum((1, 2)) / 2, matrices\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(PENALTIES, "squares", "squares:squares")
    layer = nn.Conv2d(2, 30, 3)
    before = layer.weight.detach().clone()
    ours = with_gradient(ok.OrthogonalityPenalty(layer, kind="squares")(), layer.weight)
    assert_close((*ours, layer.weight), (before.square().sum() / 8, before / 4, before))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_products_through_onednn_are_the_same_and_use_public_operators(monkeypatch):
    layer, results = nn.Conv1d(192, 170, 2), []
    for enabled in (False, True):
        monkeypatch.setattr("orthokit._core.hardware._HAS_ONEDNN", enabled)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            value = ok.orthogonality_error(layer)
        results.append([value, *torch.autograd.grad(value, layer.weight)])
    assert_close(*results)
    names = {event.name for event in profile.events()}
    assert "aten::mkldnn_convolution" in names
    assert not any(name.startswith(("mkldnn::", "aten::slow_conv")) for name in names)
