import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from timm.optim.muon import Muon as TimmMuon
from torch import nn

import orthokit as ok
from orthokit.training import _loop, _muon
from orthokit.training._graph import Replayed

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_muon_takes_timms_steps():
    layers = [
        nn.Conv2d(8, 16, 3),
        nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last),
        nn.Linear(8, 24),
    ]
    ours = [layer.weight for layer in layers]
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    settings = {"weight_decay": 0.3, "momentum": 0.8}
    optimizers = (
        _muon.Muon(ours, torch.tensor(0.02), **settings),
        TimmMuon(
            theirs, 0.02, nesterov=True, ns_coefficients="original", ns_steps=_muon._ITERATIONS, **settings
        ),
    )
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, before in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.03 * (other - before).norm()


@needs_gpu
@pytest.mark.parametrize(
    "options", [{"head": "code", "penalty": "conv"}, {"optimizer": "sgd", "cutout": 2, "flip": True}], ids=str
)
def test_a_recorded_step_trains_as_an_ordinary_one(tmp_path, options):
    options = options | {
        "width": 0.25,
        "epochs": 1,
        "batch_size": 128,
        "precision": "float32",
        "report": False,
    }
    made = []
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        with mock.patch.object(
            _loop, "Replayed", lambda *arguments: made.append(Replayed(*arguments)) or made[0]
        ):
            recorded = ok.train("digits", out=tmp_path / "recorded", **options)
        ordinary = ok.train("digits", out=tmp_path / "ordinary", graph=False, **options)
    assert made[0].graph is not None
    torch.testing.assert_close(
        *(load_file(run.path / "model.safetensors") for run in (recorded, ordinary)), rtol=1e-2, atol=1e-2
    )


@needs_gpu
def test_a_function_that_waits_for_the_gpu_is_not_recorded():
    replayed = Replayed(lambda x: x * x.sum().item(), torch.device("cuda"))
    assert [replayed(torch.full((1,), n, device="cuda")).item() for n in range(6)] == [
        n * n for n in range(6)
    ]
    assert replayed.graph is None
