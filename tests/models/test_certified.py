"""The certified network and its recipe."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch.testing import assert_close

import orthokit as ok
from orthokit.models import certified_defaults, certified_network, certified_optimizer, finish_certified_


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 64, 64), (3, 9, 70)])
def test_the_bound_is_one_for_any_image(shape):
    model, x = certified_network(shape, 3, 0.2), torch.rand(2, *shape)
    assert model(x).shape == (2, 3)
    assert ok.lipschitz_bound(model[:-1], x) == pytest.approx(1, abs=1e-3)


def test_a_copy_exports_to_onnx():
    pytest.importorskip("onnxscript")
    model, x = certified_network((1, 7, 10), 3, 0.1), torch.rand(5, 1, 7, 10)
    model(x)
    program = torch.onnx.export(
        copy.deepcopy(model).eval(), (x[:2],), dynamic_shapes=[{0: "n"}], verbose=False
    )
    assert_close(program(x)[0], model.eval()(x))


@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_the_recipe_certifies_digits_and_no_attack_succeeds_inside_a_radius(use_bfloat16):
    torch.manual_seed(0)
    images, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    x = images.float().view(-1, 1, 8, 8) / 16
    model, defaults = (
        certified_network((1, 8, 8), 10, 0.25),
        certified_defaults((1, 8, 8), 1500, None, on_gpu=False),
    )
    optimizer = certified_optimizer(model, 0.0, defaults["momentum"], use_bfloat16=use_bfloat16)
    criterion = ok.CertifiedLoss(model, 0.3)
    for step, rows in enumerate(torch.randint(1500, (80, 64))):
        for group in optimizer.param_groups:
            group["lr"] = defaults["rate"] * (1 - step / 80)
        optimizer.zero_grad()
        criterion(model(x[rows]), labels[rows], step / 80).backward()
        optimizer.step()
    finish_certified_(model)
    assert ok.lipschitz_bound(model[:-1], x) == pytest.approx(1, abs=1e-3)
    x, labels = x[1500:], labels[1500:]
    predicted, radii = ok.certify(model, x)
    assert ((predicted == labels) & (radii > 0.3)).float().mean() > 0.6
    for multiple, fooled in [(1, False), (3, True)]:
        _, success = ok.analysis.pgd_attack(
            model, x[:40], predicted[:40], multiple * radii[:40], steps=15, restarts=0
        )
        assert success.any() == fooled
