"""A user's own network, transform and callbacks."""

import copy
import csv
import json
import runpy
import shlex
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from torch import nn

import orthokit as ok
from orthokit.cli import main
from orthokit.experiments import _compare
from orthokit.models import custom_entry

QUICK = {"epochs": 4, "report": False, "progress": False}
CODE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.first, self.second = nn.Linear(256, 7), nn.Conv2d(1, 8, 3), nn.Conv2d(8, 16, 3)

    def forward(self, x):
        return self.out(self.second(self.first(x).relu()).relu().view(x.shape[0], -1))

class Tanh(Net):
    def forward(self, x):
        return self.out(self.second(self.first(x).tanh()).tanh().flatten(1))

class Logs(Net):
    def forward(self, x):
        return super().forward(x).log_softmax(1)

def dim(images):
    return 0.9 * images
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    return runpy.run_path("mine.py")


def test_a_module_trains_unchanged_and_is_passed_again_to_predict(code, digits):
    model = code["Net"]()
    before = copy.deepcopy(model.state_dict())
    run = ok.train("digits", model=model, **QUICK | {"report": True})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert ok.evaluate(run, "digits", model=code["Net"])["accuracy"] > 0.9
    for other, message in (
        (None, "Pass it again"),
        (code["Tanh"], "other scores"),
        (nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), "differ"),
    ):
        with pytest.raises(ok.InputError, match=message):
            ok.load(run, model=other)


def test_the_commands_take_a_file_which_no_model_file_names(code, write_folder, tmp_path, capsys):
    write_folder(tmp_path / "data", {"a": 0, "b": 1}, count=30)
    own = ["--model", "mine.py:Net"]
    main(["train", "data", "--out", "run", "--transform", "mine.py:dim", "--lr", "0.01", "--no-report", *own])
    assert b"mine.py" not in (tmp_path / "run/model.safetensors").read_bytes()
    main(["export", "run", "model.onnx", *own])
    main(["inspect", "run", *own])
    capsys.readouterr()
    main(["evaluate", "run", "data", *own])
    assert json.loads(capsys.readouterr().out)["accuracy"] == 1
    main(["predict", "run", "data/b/0.png", *own])
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    session = onnxruntime.InferenceSession("model.onnx")
    images = ok.export_input("data/b/0.png", session.get_modelmeta().custom_metadata_map["input"])
    assert session.run(None, {"images": images})[0][0, 1] == pytest.approx(float(row["confidence"]), abs=1e-4)


def test_compare_takes_it_too_and_prints_a_command_that_runs(code):
    arms = {"baseline": {"head": "linear", "penalty": "none", "init": "default"}}
    with mock.patch.object(
        _compare, "arms_for", return_value=arms | {"code head": arms["baseline"] | {"head": "code"}}
    ):
        found = ok.compare("digits", model="mine.py:Net", seeds=2, share=0.3, **QUICK | {"epochs": 1})
    main([*shlex.split(found.command)[1:], "--out", "again", "--no-report"])
    assert ok.load("again", model=code["Net"]).options == ok.load(found.best, model=code["Net"]).options


def test_a_transform_gets_each_training_batch_from_0_to_1_and_no_other(tmp_path):
    batches = []

    def blank(images):
        batches.append(images)
        return torch.rand_like(images)

    run = ok.train(
        "digits", out=tmp_path, width=0.06, transform=blank, init="default", **QUICK | {"epochs": 1}
    )
    seen = torch.cat(batches)
    assert (seen.shape[1:], seen.min(), seen.max()) == ((1, 8, 8), 0, 1)
    assert 0 <= len(seen) - run.metrics["images"]["train"] < len(batches)
    assert run.metrics["test_accuracy"] < 0.3
    with pytest.raises(ok.InputError, match="transform must map"):
        ok.train("digits", out=tmp_path / "bad", transform=lambda images: images[0], **QUICK)


def test_callbacks_get_the_rows_of_the_history(tmp_path):
    rows = []
    run = ok.train(
        "digits", out=tmp_path, width=0.06, lr=0.02, schedule="steps", callbacks=[rows.append], **QUICK
    )
    saved = list(csv.DictReader((run.path / "history.csv").read_text().splitlines()))
    assert [{name: float(value) for name, value in row.items()} for row in saved] == rows
    assert [row["lr"] for row in rows] == pytest.approx(0.02 * 0.2 ** np.arange(4))
    assert rows[-1]["validation_loss"] < rows[0]["validation_loss"]


def test_trained_weights_are_told_from_fresh_ones_with_no_norm_layer(code, pretrained):
    fresh = [
        code["Net"](),
        ok.init.orthogonal_(code["Net"]()),
        torchvision.models.squeezenet1_1(),
        torchvision.models.resnet18(),
    ]
    assert not any(custom_entry(model)[0].has_weights for model in fresh)
    assert custom_entry(pretrained)[0].has_weights
    assert custom_entry(nn.Sequential(*(part for part in pretrained if "Norm" not in str(part))))[
        0
    ].has_weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": torchvision.transforms.Normalize(0.5, 0.5)}, "Leave out Normalize"),
        ({"transform": torchvision.transforms.ToTensor()}, "leave out ToTensor"),
        ({"model": "mine.py:Logs"}, "give it 10 outputs"),
    ],
)
def test_the_usual_slips_are_refused_with_their_fix(code, options, message):
    with pytest.raises(ok.InputError, match=message):
        ok.train("digits", **QUICK | options)


def test_resuming_needs_the_same_network_and_transform(code):
    def stop(row):
        raise KeyboardInterrupt

    options = QUICK | {
        "model": code["Net"],
        "transform": code["dim"],
        "out": "run",
        "resume": True,
        "share": 0.2,
    }
    with pytest.raises(KeyboardInterrupt):
        ok.train("digits", save_every=0, callbacks=[stop], **options)
    for other, message in (
        ({"model": code["Tanh"]}, "other scores"),
        ({"transform": torch.sqrt}, "another transform"),
    ):
        with pytest.raises(ok.InputError, match=message):
            ok.train("digits", **options | other)
    assert ok.train("digits", **options).metrics["kept_epoch"] == 4
