from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import orthokit as ok
from orthokit._core.cuda_graph import GraphedFunction
from orthokit._core.distributed import World
from orthokit.data import epoch_draws, open_source
from orthokit.models import build
from orthokit.training import _loop, make_plan
from orthokit.training._step import Step

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "options", [{"head": "code", "penalty": "conv"}, {"optimizer": "sgd", "head": "linear"}], ids=str
)
def test_a_step_reads_no_value_back_and_makes_no_tensor_from_python(options, monkeypatch):
    """Either would keep a GPU from recording it."""
    monkeypatch.setattr(ok.CodeLoss, "_check", lambda *_: None)  # It reads values on a CPU only.
    options = ok.Options(width=0.1, shift=1, flip=True, cutout=2, **options)
    plan = make_plan(open_source("digits"), options, World(torch.device("cpu")))
    step, draws = (
        Step(build(plan.config.spec.architecture), plan, 1),
        epoch_draws(8, 8, 0, 1, plan.world.device)[0],
    )
    batch = plan.data.train.pixels(draws[:, 0]), plan.data.train.labels[:8], draws, torch.tensor(0.5)
    step(*batch)
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    with Recorder():
        step(*batch)
    assert "convolution_backward" in seen
    assert not seen & {"_local_scalar_dense", "item", "nonzero", "equal", "lift_fresh"}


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
            _loop, "GraphedFunction", lambda *arguments: made.append(GraphedFunction(*arguments)) or made[0]
        ):
            recorded = ok.train("digits", out=tmp_path / "recorded", **options)
        ordinary = ok.train("digits", out=tmp_path / "ordinary", graph=False, **options)
    assert made[0].graph is not None
    torch.testing.assert_close(
        *(load_file(run.path / "model.safetensors") for run in (recorded, ordinary)), rtol=1e-2, atol=1e-2
    )


@needs_gpu
def test_a_function_that_waits_for_the_gpu_is_not_recorded():
    replayed = GraphedFunction(lambda x: x * x.sum().item(), torch.device("cuda"))
    assert [replayed(torch.full((1,), n, device="cuda")).item() for n in range(6)] == [
        n * n for n in range(6)
    ]
    assert replayed.graph is None
