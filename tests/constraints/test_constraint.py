import copy

import pytest
import torch
from hypothesis import given
from optimizers import Interruptible
from oracles import dense_error, layers
from timm.optim import Lookahead
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from orthokit._core.errors import Diverged, InputError
from orthokit.analysis import singular_values
from orthokit.constraints import OrthogonalConstraint, _constraint
from orthokit.constraints._stack import Stack
from orthokit.constraints._steps import shorten_update_
from orthokit.init import orthogonal_


def network():
    return orthogonal_(
        nn.Sequential(
            nn.Conv2d(1, 16, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.Flatten(),
            nn.Linear(256, 32),
            nn.Linear(32, 10),
        )
    )


def largest_value(model):
    return max(singular_values(model[index], 8)[0].item() for index in (0, 2, 4, 6))


def train(model, optimizer, digits, steps, after=lambda: None):
    losses = []
    images, labels = (part[:64] for part in digits)  # L-BFGS needs one objective throughout.
    for _ in range(steps):

        def closure():
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(4 * model(images), labels)
            loss.backward()
            return loss

        losses.append(optimizer.step(closure).item())
        after()
    return losses


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_constraint, "_reads_values", lambda _: False)


@given(layer=layers())
def test_a_step_follows_the_dense_operators_gradient(layer):
    constraint = OrthogonalConstraint(orthogonal_(layer))
    layer.weight.data += 1e-4 * torch.randn_like(layer.weight)
    before = layer.weight.detach().clone()
    (gradient,) = torch.autograd.grad(dense_error(layer), layer.weight)
    constraint.step()
    assert_close(before - layer.weight, gradient / 8, rtol=1e-2, atol=1e-9)


@pytest.mark.parametrize("settings", [(64, 64, 3), (20, 64, 3, 2), (64, 80, (2, 3))])
def test_a_wide_float32_layer_steps_as_in_float64(settings):
    layer = orthogonal_(nn.Conv2d(*settings))
    twin = copy.deepcopy(layer).double()
    constraints = OrthogonalConstraint(layer), OrthogonalConstraint(twin)
    for size in (0, 1e-3):
        twin.weight.data.copy_(layer.weight.data.add_(size * torch.randn_like(layer.weight)))
        for constraint in constraints:
            constraint.step()
        assert_close(layer.weight, twin.weight.float(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("kernel", [1, 3, 8])
def test_an_update_is_shortened_by_its_norm_as_an_operator(kernel):
    layer = orthogonal_(nn.Conv2d(4, 6, kernel))
    stack = Stack({"": layer})
    before = stack.read()
    # Its gain is at one frequency, and is many times that of the flattened kernel.
    wave = torch.cos(2 * torch.pi * torch.arange(kernel) * (kernel // 4) / (2 * kernel - 1))
    update = torch.randn(6, 1, 1, 1) * torch.randn(4, 1, 1) * wave.expand(kernel, -1)
    layer.weight.data += update
    kernels = stack.read()
    shorten_update_(stack, kernels, before, 0.3)
    stack.write(kernels - before)
    assert singular_values(layer, 2 * kernel - 1)[0] == pytest.approx(0.3, rel=1e-3)


def test_alike_layers_step_as_they_would_alone():
    model = orthogonal_(nn.Sequential(*(nn.Conv2d(4, 24, 3, 2, groups=2) for _ in range(3))))
    model[1].to(memory_format=torch.channels_last)
    twins = copy.deepcopy(model)
    constraints = [OrthogonalConstraint(model, "all"), *map(OrthogonalConstraint, twins)]
    for scale, layer, twin in zip((0.01, 0.02, 0.001), model, twins, strict=True):
        twin.weight.data.copy_(layer.weight.data.add_(scale * torch.randn_like(layer.weight)))
    for constraint in constraints:
        constraint.step()
    assert_close(model.state_dict(), twins.state_dict())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9}),
        (torch.optim.AdamW, {"lr": 3e-3, "fused": True}),
        (torch.optim.RMSprop, {"lr": 1e-3}),
        (lambda parameters: Lookahead(torch.optim.Adam(parameters, 5e-3)), {}),
        (torch.optim.LBFGS, {"max_iter": 3, "line_search_fn": "strong_wolfe"}),
    ],
)
def test_a_network_learns_and_stays_orthogonal(kind, settings, digits):
    model = network()
    optimizer = kind(model.parameters(), **settings)
    OrthogonalConstraint(model).attach(optimizer)
    losses = train(model, optimizer, digits, 25)
    assert min(losses) < losses[0] / 2
    assert largest_value(model) < 1.1


@pytest.mark.filterwarnings("ignore:The constraint is not keeping up")
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("kind", "lr"), [(torch.optim.SGD, 1e4), (torch.optim.Adam, 10.0)])
def test_a_wild_rate_is_shortened_without_extra_steps(kind, lr, digits):
    model = network()
    optimizer = kind(model[:-1].parameters(), lr)
    for layer in model[:-1]:
        if hasattr(layer, "bias"):
            layer.bias.requires_grad_(False)
    OrthogonalConstraint(model).attach(optimizer)
    train(model, optimizer, digits, 60)
    assert largest_value(model) < 1.3


@pytest.mark.parametrize("size", [0.1, 10, 1e4])
def test_a_thrown_layer_is_brought_back(size):
    layer = orthogonal_(nn.Conv2d(8, 8, 3))
    constraint = OrthogonalConstraint(layer)
    layer.weight.data += size * torch.randn_like(layer.weight)
    constraint.step()
    assert singular_values(layer, 8)[0] < 1.3


@pytest.mark.parametrize(("value", "message"), [(0.0, "threw 4 too far"), (torch.nan, "of 4 have over")])
def test_a_layer_that_cannot_be_saved_is_named(value, message):
    model = network()
    constraint = OrthogonalConstraint(model)
    model[4].weight.data.fill_(value)
    with pytest.raises(Diverged, match=message):
        constraint.step()


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_thrown_layer_is_reported_where_no_value_is_read():
    layer = orthogonal_(nn.Conv2d(8, 8, 3))
    constraint = OrthogonalConstraint(layer)
    layer.weight.data += torch.randn_like(layer.weight)
    with pytest.raises(RuntimeError, match="far from orthogonal"):
        constraint.step()


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_step_reads_no_value_back_and_makes_no_tensor_from_python(digits):
    """Either would keep a GPU from recording it."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    OrthogonalConstraint(model).attach(optimizer)
    train(model, optimizer, digits, 1)
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    with Recorder():
        optimizer.step()
    assert "bmm" in seen
    assert not seen & {"_local_scalar_dense", "item", "nonzero", "equal", "lift_fresh"}


def test_attaching_equals_stepping_under_a_subclass_autocast_and_a_scaler(digits):
    plain, attached = network(), network()
    train(plain, torch.optim.SGD(plain.parameters(), 0.01), digits, 1, OrthogonalConstraint(plain).step)
    optimizer, scaler = Interruptible(attached.parameters(), 0.01), torch.amp.GradScaler("cpu")
    handle = OrthogonalConstraint(attached).attach(optimizer)
    optimizer.interrupted = True
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    optimizer.interrupted = False
    scaler.scale(nn.functional.cross_entropy(4 * attached(digits[0][:64]), digits[1][:64])).backward()
    with torch.autocast("cpu"):
        scaler.step(optimizer)
    assert_close(attached.state_dict(), plain.state_dict(), rtol=0, atol=1e-7)
    handle.remove()
    expected = attached[2].weight - 0.01 * attached[2].weight.grad
    optimizer.step()
    assert_close(attached[2].weight, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("reads_values", [True, False])
def test_one_stray_singular_value_gives_one_warning(reads_values, monkeypatch):
    monkeypatch.setattr(_constraint, "_reads_values", lambda _: reads_values)
    model = orthogonal_(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)))
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    OrthogonalConstraint(model, "all").attach(optimizer)

    def shrink_one_filter():
        for _ in range(101):
            optimizer.zero_grad()
            model[1].weight[0].square().sum().backward()
            optimizer.step()

    with pytest.warns(RuntimeWarning, match="up: 1 has a singular value of 0") as caught:
        shrink_one_filter()
    assert len(caught) == 1
    assert singular_values(model[1], 8).min() < 0.75


def test_an_enormous_update_is_shortened_to_the_same_as_a_large_one():
    results = []
    for lr in (1e2, 1e12):
        layer = orthogonal_(nn.Conv2d(8, 8, 3))
        optimizer = torch.optim.SGD([layer.weight], lr)
        OrthogonalConstraint(layer).attach(optimizer)
        layer.weight.grad = torch.randn(8, 8, 3, 3, generator=torch.Generator())
        optimizer.step()
        results.append(layer.weight)
    assert_close(*results)


def test_bfloat16_is_used_only_for_updates_that_hide_its_rounding(monkeypatch):
    monkeypatch.setattr(_constraint, "has_fast_bfloat16", lambda _: True)

    def after_a_step(lr, precision):
        layer = orthogonal_(nn.Conv2d(96, 96, 3))
        optimizer = torch.optim.SGD([layer.weight], lr)
        OrthogonalConstraint(layer, precision=precision).attach(optimizer)
        layer.weight.grad = torch.randn(96, 96, 3, 3, generator=torch.Generator()) / 60
        optimizer.step()
        return singular_values(layer, 5)

    for lr, same, other in [(0.1, "bfloat16", "float32"), (0.001, "float32", "bfloat16")]:
        values = after_a_step(lr, "auto")
        assert torch.equal(values, after_a_step(lr, same))
        assert 0 < (values - after_a_step(lr, other)).abs().max() < 0.006


def test_the_head_and_parametrised_layers_are_left_and_reported():
    model = network()
    parametrizations.weight_norm(model[2])
    report = OrthogonalConstraint(model).report()
    assert [row.name for row in report if row.skipped] == ["2", "7"]
    assert all(row.error < 1e-9 for row in report if not row.skipped)


def test_mistakes_are_refused():
    with pytest.raises(InputError, match=r"init\.orthogonal_"):
        OrthogonalConstraint(nn.Conv2d(8, 8, 3))
    with pytest.raises(InputError, match="none of the constrained"):
        OrthogonalConstraint(network()).attach(torch.optim.SGD(network().parameters()))
    with pytest.raises(InputError, match="steps must"):
        OrthogonalConstraint(network(), steps=0)
