import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import balanced_accuracy_score

import orthokit as ok
from orthokit.data import open_source
from orthokit.inference import Evaluation, Scores, read_tensors, tensor_bytes
from orthokit.training._loop import is_clearly_better

QUICK = {"width": 0.25, "epochs": 2, "precision": "float32", "progress": False, "report": False}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return ok.train("digits", out=tmp_path_factory.mktemp("run"), head="code", penalty="conv", **QUICK)


def test_the_run_folder_holds_its_record(run):
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert metrics == run.metrics
    assert metrics["test_accuracy"] > 0.95
    assert metrics["classes"] == list("0123456789")
    assert [row["epoch"] for row in csv.DictReader((run.path / "history.csv").read_text().splitlines())] == [
        "1",
        "2",
    ]


def test_the_model_file_alone_predicts_what_was_measured(run, tmp_path):
    classifier = ok.load(shutil.copy(run.path / "model.safetensors", tmp_path))
    test = open_source("digits").parts["test"]
    labels = [int(prediction.label) for prediction in classifier.predict(test.images)]
    assert np.mean(labels == test.labels) == run.metrics["test_accuracy"]
    assert balanced_accuracy_score(test.labels, labels) == pytest.approx(
        run.metrics["balanced_test_accuracy"]
    )
    assert classifier.evaluate("digits")["accuracy"] == run.metrics["test_accuracy"]


def test_files_bytes_and_the_sets_own_arrays_agree(run, tmp_path, write_folder, digits):
    classifier, sevens = ok.load(run), digits[0][digits[1] == 7][:3]
    from_files = classifier.probabilities(write_folder(tmp_path, {"7": 7}, count=3))
    for array in ((sevens * 255).byte(), sevens * 16):
        torch.testing.assert_close(classifier.probabilities(array), from_files, atol=0.02, rtol=0)


def test_stored_options_repeat_the_run_and_the_random_state_is_kept(run, tmp_path):
    random_state = torch.get_rng_state()
    again = ok.train("digits", out=tmp_path, progress=False, report=False, **ok.load(run).options)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert ok.load(again).options == ok.load(run).options
    if not torch.cuda.is_available():  # A GPU sums in no fixed order.
        torch.testing.assert_close(
            *(load_file(one.path / "model.safetensors") for one in (run, again)), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "init": "orthogonal", "head": "osl", "penalty": "srip"},
        {"optimizer": "adam", "init": "lsuv", "head": "code", "codes": "gold", "balance": True},
        {"init": "sup-walsh", "label_smoothing": 0.1, "width": 0.1, "epochs": 4},
        {"model": "ocl", "head": "ocl", "init": "default", "epochs": 4},
        {"model": "cifar-resnet18", "width": 0.1, "penalty": "kernel", "balance": True},
        {"head": "code", "members": 2, "beta": 1.0},
        {"model": "test_resnet", "pretrained": False, "width": 1, "size": 32, "head": "code"},
    ],
    ids=str,
)
def test_each_option_learns_and_reloads(tmp_path, options):
    run = ok.train("digits", out=tmp_path, **QUICK | options)
    assert ok.evaluate(run, "digits")["accuracy"] == run.metrics["test_accuracy"] > 0.8


def test_a_torchvision_model_with_versioned_layers_reloads(tmp_path):
    run = ok.train(
        "digits", out=tmp_path, model="mnasnet0_5", pretrained=False, size=32, epochs=0, progress=False
    )
    assert ok.evaluate(run, "digits")["accuracy"] == run.metrics["test_accuracy"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_file_of_each_format_still_opens(version):
    classifier = ok.load(Path(__file__).parents[1] / f"inference/format_{version}.safetensors")
    assert (classifier.classes, classifier.options["head"]) == (list("0123456789"), "code")
    assert classifier.evaluate("digits")["accuracy"] > 0.95


def test_the_penalty_reaches_the_weights(run, tmp_path):
    strong = ok.train("digits", out=tmp_path, head="code", penalty="conv", strength=0.1, **QUICK)
    weak_error, strong_error = (ok.OrthogonalityPenalty(ok.load(one).model, 1.0)() for one in (run, strong))
    assert strong_error < weak_error / 3


def test_evaluating_unsplit_data_leaves_out_what_was_trained_on(tmp_path, write_folder):
    folder = write_folder(tmp_path / "images", {"zero": 0, "one": 1}, count=20)
    run = ok.train(folder, out=tmp_path / "run", **QUICK)
    result = ok.evaluate(run, folder)
    assert (result["images"], result["accuracy"]) == (8, run.metrics["test_accuracy"])
    assert ok.evaluate(run, write_folder(tmp_path / "new", {"zero": 0}, count=5, skip=20))["images"] == 5
    other = ok.evaluate(run, write_folder(tmp_path / "other", {"two": 2}))
    assert (other["accuracy"], other["other_classes"]["names"], other["other_classes"]["images"]) == (
        None,
        ["two"],
        12,
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (2, 3), (13, 50), (70, 25)])
def test_the_default_network_takes_any_shape(tmp_path, shape):
    labels = np.arange(40) % 2
    images = np.uint8(
        np.random.default_rng(0).integers(99, size=(40, *shape, 1)) + 150 * labels[:, None, None, None]
    )
    assert ok.train((images, labels), out=tmp_path, **QUICK | {"epochs": 40}).metrics["test_accuracy"] > 0.8


def test_the_temperature_undoes_label_smoothing_and_is_saved(run):
    classifier, test = ok.load(run), open_source("digits").parts["test"]
    raw = classifier.model(
        classifier.normaliser(torch.tensor(test.images[..., None] * 255 / 16).to(classifier.normaliser.scale))
    )
    assert raw.softmax(1).amax(1).mean() < 0.9 < classifier.probabilities(test.images).amax(1).mean()
    assert classifier.evaluate("digits")["calibration_error"] == pytest.approx(
        run.metrics["calibration_error"], abs=1e-5
    )
    assert run.metrics["calibration_error"] < 0.03


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_a_compiled_model_learns_in_bfloat16(tmp_path):
    run = ok.train("digits", out=tmp_path, compile=True, **QUICK | {"width": 0.125, "precision": "bfloat16"})
    assert run.metrics["test_accuracy"] > 0.9


def test_three_images_a_class_are_enough(tmp_path, write_folder):
    run = ok.train(
        write_folder(tmp_path / "images", {"a": 0, "b": 1}, count=3), out=tmp_path / "run", **QUICK
    )
    assert run.metrics["images"] == {"train": 4, "val": 0, "test": 2}
    assert run.metrics["validation_accuracy"] is None


def test_a_run_is_replaced_only_when_asked_and_only_by_a_finished_one(run, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ok.InputError, match="--overwrite"):
        ok.train("digits", out=folder, **QUICK)
    with pytest.raises(ok.InputError, match="--rate below"):
        ok.train("digits", out=folder, overwrite=True, optimizer="sgd", rate=1e30, **QUICK)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    ok.train("digits", out=folder, overwrite=True, **QUICK | {"epochs": 0})
    assert (folder / "model.safetensors").read_bytes() != before["model.safetensors"]
    assert (folder / "notes.txt").read_text() == "mine"


def test_runs_without_a_folder_each_get_a_new_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [ok.train("digits", **QUICK | {"epochs": 0}).path.name for _ in range(2)] == ["digits", "digits-2"]


def test_damaged_and_newer_model_files_are_explained(run, tmp_path):
    source, path = run.path / "model.safetensors", tmp_path / "model.safetensors"
    path.write_bytes(source.read_bytes()[:-100])
    with pytest.raises(ok.InputError, match="damaged"):
        ok.load(path)
    tensors, metadata = read_tensors(source)
    del metadata["crc32"]
    path.write_bytes(tensor_bytes(tensors, metadata | {"format_version": 99}))
    with pytest.raises(ok.InputError, match="Upgrade"):
        ok.load(path)


def test_an_earlier_epoch_must_win_beyond_noise():
    last = torch.arange(100) < 80
    assert is_clearly_better(torch.arange(100) < 85, last)
    assert not is_clearly_better(torch.arange(100) < 84, last)
    assert not is_clearly_better(torch.arange(100) >= 12, last)


def test_calibration_error_by_hand():
    probabilities = torch.tensor([[0.9, 0.1]] * 4 + [[0.45, 0.55]] * 4)
    figures = Evaluation.of(Scores(probabilities.log()), torch.tensor([0, 0, 0, 1, 1, 1, 1, 1])).metrics()
    assert figures == pytest.approx({"accuracy": 7 / 8, "balanced_accuracy": 0.9, "calibration_error": 0.3})
