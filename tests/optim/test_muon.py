import copy
import io

import pytest
import torch
from timm.optim.muon import Muon as TimmMuon
from torch import distributed, nn
from torch.nn.functional import cross_entropy

import orthokit as ok


def network():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128, 10),
    )


def loss_of(model, digits, step=0):
    images, labels = (part[64 * (step % 20) :][:64] for part in digits)
    return cross_entropy(model(images), labels)


def train(model, optimizer, digits, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, digits, step).backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("use_bfloat16", [False, True])
@pytest.mark.parametrize("ns_steps", [3, 5])
def test_it_takes_timms_steps(ns_steps, use_bfloat16):
    layers = nn.Conv2d(8, 16, 3), nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last), nn.Linear(8, 24)
    ours = [layer.weight for layer in layers]
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    settings = {"weight_decay": 0.3, "momentum": 0.8, "ns_steps": ns_steps}
    optimizers = (
        ok.Muon(ours, 0.02, use_bfloat16=use_bfloat16, **settings),
        TimmMuon(theirs, 0.02, nesterov=True, ns_coefficients="original", **settings),
    )
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, before in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.04 * (other - before).norm()


def test_a_group_without_muon_is_adamw(digits):
    ours, theirs = (model := network()), copy.deepcopy(model)
    optimizer = ok.Muon([{"params": ours.parameters(), "use_muon": False, "lr": 0.003}], weight_decay=0.2)
    adamw = torch.optim.AdamW(theirs.parameters(), 0.003, (0.9, 0.99), weight_decay=0.2)
    found, wanted = train(ours, optimizer, digits, range(3)), train(theirs, adamw, digits, range(3))
    del found[1], wanted[1]  # Batch norm cancels this bias, so its gradient is rounding alone.
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_model_is_divided_by_the_order_of_running():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.inner, self.first = nn.Linear(8, 2), nn.Linear(8, 8), nn.Linear(4, 8)

        def forward(self, x):
            return self.out(self.inner(self.first(x)))

    groups = ok.Muon(model := HeadFirst()).param_groups
    assert [p for group in groups if group["use_muon"] for p in group["params"]] == [model.inner.weight]
    assert sum(len(group["params"]) for group in groups) == 6


def test_a_closure_runs_and_gradients_are_left_alone(digits):
    model, gradients = network(), []

    def closure():
        (loss := loss_of(model, digits)).backward()
        gradients.extend(parameter.grad.clone() for parameter in model.parameters())
        return loss

    assert ok.Muon(model).step(closure) > loss_of(model, digits)
    torch.testing.assert_close(
        [parameter.grad for parameter in model.parameters()], gradients, rtol=0, atol=0
    )


def test_a_scheduler_scales_every_group(digits):
    models = (model := network()), copy.deepcopy(model)
    optimizers = ok.Muon(models[0], 0.02), ok.Muon(models[1], 0.005)
    torch.optim.lr_scheduler.ConstantLR(optimizers[0], 0.25)
    torch.testing.assert_close(
        *(train(*pair, digits, range(2)) for pair in zip(models, optimizers, strict=True))
    )
    torch.optim.lr_scheduler.OneCycleLR(optimizers[1], 0.01, total_steps=9)


def test_a_saved_state_continues_exactly(digits):
    optimizer = ok.Muon(model := network(), 0.02)
    train(model, optimizer, digits, range(3))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    restored = ok.Muon(twin := copy.deepcopy(model))
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    found, wanted = train(twin, restored, digits, range(3, 6)), train(model, optimizer, digits, range(3, 6))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_grad_scaler_unscales_and_skips_overflow(digits):
    plain, scaler = copy.deepcopy(model := network()), torch.amp.GradScaler("cpu")
    optimizer = ok.Muon(model)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * loss_of(model, digits)).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(list(model.parameters()), train(plain, ok.Muon(plain), digits, [0]))


def test_a_distributed_model_gets_the_same_steps(digits, tmp_path):
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        plain = copy.deepcopy(model := network())
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        found = train(wrapped, ok.Muon(wrapped), digits, range(3))
    finally:
        distributed.destroy_process_group()
    torch.testing.assert_close(found, train(plain, ok.Muon(plain), digits, range(3)))


def test_a_layer_that_is_unfrozen_later_is_updated_from_then_on(digits):
    (model := network())[3].requires_grad_(False)
    optimizer, before = ok.Muon(model), model[3].weight.clone()
    train(model, optimizer, digits, [0])
    assert torch.equal(model[3].weight, before)
    train(model.requires_grad_(True), optimizer, digits, [1])
    assert not torch.equal(model[3].weight, before)
