"""Every way of applying the penalty gives the update of ``loss + strength * dense_error``."""

import copy
from unittest import mock

import pytest
import torch
from optimizers import Interruptible
from oracles import dense_error
from timm.optim import Lookahead
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit.penalties import _evaluate, _graphs

STRENGTH = 0.2


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Conv1d(4, 3, 3, stride=2))


def task_loss(model, part=0):
    return model(torch.linspace(-1, 1 + part, 72).view(4, 2, 9)).square().mean()


def reference(model, make_optimizer, strengths=(STRENGTH,) * 3):
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model.parameters())
    for strength in strengths:
        optimizer.zero_grad()
        loss = (task_loss(model, 0) + task_loss(model, 1)) / 2
        (loss + strength * (dense_error(model[0]) + dense_error(model[2]))).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("form", ["loss", "add_gradients", "attach", "attach_and_unscale"])
def test_forms_agree_under_fusing_scaling_and_accumulation(model, kind, fused, scaled, form):
    expected = reference(model, lambda parameters: kind(parameters, 0.05))
    optimizer = kind(model.parameters(), 0.05, fused=fused)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    penalty = ok.OrthogonalityPenalty(model, STRENGTH, layers="all")
    if form.startswith("attach"):
        penalty.attach(optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        for part in range(2):
            scaler.scale((task_loss(model, part) + (penalty() if form == "loss" else 0)) / 2).backward()
        if form in ("add_gradients", "attach_and_unscale"):
            scaler.unscale_(optimizer)
        if form == "add_gradients":
            penalty.add_gradients_()
        scaler.step(optimizer)
        scaler.update()
    assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_does_not_erase_the_penalty(model, fused, by_keyword):
    expected = reference(model, lambda parameters: torch.optim.SGD(parameters, 0.05))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, fused=fused)
    ok.OrthogonalityPenalty(model, STRENGTH, layers="all").attach(optimizer)

    def closure():
        optimizer.zero_grad()
        loss = (task_loss(model, 0) + task_loss(model, 1)) / 2
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert_close(model.state_dict(), expected)


def test_a_schedule_runs_every_nth_step_until_removed(model):
    expected = reference(
        model, lambda parameters: torch.optim.SGD(parameters, 0.05), [0, 0.04, 0, 0.08, 0, 0]
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    penalty = ok.OrthogonalityPenalty(model, lambda step: 0.01 * step, layers="all", every=2)
    handle = penalty.attach(optimizer, first_step=1)
    for step in range(1, 7):
        if step == 5:
            handle.remove()
        optimizer.zero_grad()
        ((task_loss(model, 0) + task_loss(model, 1)) / 2).backward()
        optimizer.step()
    assert_close(model.state_dict(), expected)
    with pytest.raises(ok.InputError, match="step number"):
        penalty()


def test_attach_reaches_only_its_optimisers_weights(model):
    penalty = ok.OrthogonalityPenalty(model, STRENGTH, layers="all")
    optimizer = torch.optim.SGD(model[0].parameters(), 0.05)
    penalty.attach(optimizer)
    optimizer.step()
    assert model[0].weight.grad.any()
    assert model[2].weight.grad is None
    with pytest.raises(ok.InputError, match="holds none"):
        penalty.attach(torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.05))


@pytest.mark.parametrize("form", ["loss", "add_gradients", "attach"])
def test_forms_agree_when_compiled(model, form):
    torch.compiler.reset()
    expected = reference(model, lambda parameters: torch.optim.SGD(parameters, 0.05))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    penalty = ok.OrthogonalityPenalty(model, STRENGTH, layers="all")
    if form == "attach":
        penalty.attach(optimizer)

    @torch.compile(fullgraph=True, backend="inductor" if form == "loss" else "aot_eager")
    def loss():
        return (task_loss(model, 0) + task_loss(model, 1)) / 2 + (penalty() if form == "loss" else 0)

    @torch.compile(backend="aot_eager")
    def update():
        if form == "add_gradients":
            penalty.add_gradients_()
        optimizer.step()

    for _ in range(3):
        optimizer.zero_grad()
        loss().backward()
        update()
    assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_compiled_autocast_gives_the_eager_value(dtype):
    penalty = ok.OrthogonalityPenalty(nn.Conv1d(64, 64, 3), lambda step: step / 2, every=2)
    compiled = torch.compile(lambda step: penalty(step), fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", dtype):
        assert [compiled(step).item() for step in range(20)] == pytest.approx(
            [penalty(step).item() for step in range(20)]
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["conv", "kernel", "coherence", "srip", "spectral"])
def test_a_replayed_cuda_graph_follows_the_weights(model, kind):
    on_gpu = copy.deepcopy(model).cuda()
    for step in range(8):
        if step == 4:
            model.double(), on_gpu.double()
        results = []
        for network in (model, on_gpu):
            network.zero_grad()
            value = ok.OrthogonalityPenalty(network, STRENGTH, kind, "all", squared=False)()
            value.backward()
            results.append([value, network[0].weight.grad, network[2].weight.grad])
            network[0].weight.data *= 1.1
        assert_close(*results, check_device=False, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("form", ["loss", "add_gradients"])
def test_a_graph_is_captured_once_for_each_place_of_the_weights(model, monkeypatch, form):
    def capture(weights, *settings):
        """Stand in for a CUDA graph: it reads the same memory each time, and overwrites one result."""
        addresses = [weight.detach() for weight in weights]
        result = _evaluate.evaluate(addresses, *settings, gradient=True)

        def replay():
            total, gradients = _evaluate.evaluate(addresses, *settings, gradient=True)
            torch._foreach_copy_([result.total, *result.gradients], [total, *gradients])

        return mock.Mock(replay=replay), result

    monkeypatch.setattr(_graphs, "may_replay", lambda _: True)
    monkeypatch.setattr(_graphs, "_capture", captures := mock.Mock(wraps=capture))
    penalty, found, expected = ok.OrthogonalityPenalty(model, STRENGTH, layers="all"), [], []
    for step in range(8):
        if step == 4:
            model[2].weight.data = model[2].weight.data * 2
        model[0].weight.data.mul_(1.1)
        model.zero_grad()
        value = penalty() if form == "loss" else penalty.add_gradients_()
        if form == "loss":
            value.backward()
        found.append([value, model[0].weight.grad, model[2].weight.grad])
        dense = STRENGTH * (dense_error(model[0]) + dense_error(model[2]))
        expected.append([dense, *torch.autograd.grad(dense, [model[0].weight, model[2].weight])])
    assert_close(found, expected, check_dtype=False, rtol=1e-5, atol=1e-6)
    assert captures.call_count == 2


def test_added_gradients_pass_through_a_weights_hook_and_skip_a_weight_frozen_later(model):
    penalty = ok.OrthogonalityPenalty(model, STRENGTH, layers="all")
    with model[0].weight.register_hook(torch.zeros_like):
        penalty.add_gradients_()
    assert model[2].weight.grad.any()
    assert not model[0].weight.grad.any()
    model.zero_grad()
    model[2].requires_grad_(False)
    assert_close(penalty.add_gradients_(), STRENGTH * dense_error(model[0]), check_dtype=False)
    assert model[2].weight.grad is None


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: Interruptible(parameters, 0.05),
        lambda parameters: Lookahead(torch.optim.SGD(parameters, 0.05), k=10),
    ],
    ids=["subclass", "wrapper"],
)
def test_attach_acts_once_a_step_on_a_derived_optimiser(model, make, with_closure):
    expected = reference(model, lambda parameters: torch.optim.SGD(parameters, 0.05), [0.1, 0.2, 0.3])
    optimizer = make(model.parameters())
    ok.OrthogonalityPenalty(model, lambda step: 0.1 * (step + 1), layers="all").attach(optimizer)

    def closure():
        optimizer.zero_grad()
        ((task_loss(model, 0) + task_loss(model, 1)) / 2).backward()

    for _ in range(3):
        optimizer.step(closure if with_closure else closure())
    assert_close(model.state_dict(), expected)


def test_attach_goes_on_after_an_interrupted_step(model):
    optimizer = Interruptible(model.parameters(), 0.0)
    ok.OrthogonalityPenalty(model, STRENGTH, layers="all").attach(optimizer)
    optimizer.interrupted = True
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    optimizer.interrupted = False
    optimizer.zero_grad()
    optimizer.step()
    assert_close(
        model[0].weight.grad, STRENGTH * torch.autograd.grad(dense_error(model[0]), model[0].weight)[0]
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_outlives_the_cached_workspaces():
    model = nn.Sequential(*(nn.Linear(8192, 64, device="cuda") for _ in range(2)))
    penalty = ok.OrthogonalityPenalty(model, layers="all")
    values = [penalty().item() for _ in range(2)]
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**23, device="cuda") for _ in range(8)]
    assert penalty().item() == pytest.approx(values[0])
    assert all((tensor == 1).all() for tensor in bystanders)
