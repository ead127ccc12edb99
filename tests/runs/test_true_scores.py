"""A score is of images that the model has not seen, and what is stored is what was written."""

import csv
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import StackDataset

import orthokit as ok
from orthokit.cli import main
from orthokit.inference import read_tensors, tensor_bytes
from orthokit.optim import _muon
from orthokit.runs import _train

QUICK = {"width": 0.0625, "epochs": 2, "report": False, "progress": False}


def rows_of(run):
    return list(csv.DictReader((run.path / "predictions.csv").read_text("utf-8").splitlines()))


@pytest.fixture(scope="module")
def data(tmp_path_factory, write_folder):
    root = tmp_path_factory.mktemp("data")
    write_folder(root / "train", {"=a": 3, "b": 8}, count=30)
    write_folder(root / "test", {"=a": 3, "b": 8}, count=10, skip=50)
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return ok.train(data, out=tmp_path_factory.mktemp("run"), seed=3, **QUICK)


def test_predictions_csv_shows_the_split_and_repeats_the_score(run, data):
    rows = rows_of(run)
    assert sorted(row["path"] for row in rows) == sorted(
        str(f.relative_to(data)) for f in data.rglob("*.png")
    )
    assert {row["label"] for row in rows} == {"'=a", "b"}
    for split, figure in {"test": "test_accuracy", "val": "validation_accuracy"}.items():
        own = [row for row in rows if row["split"] == split]
        assert np.mean([row["label"] == row["prediction"] for row in own]) == run.metrics[figure]
        found = ok.predict(run, [data / row["path"] for row in own])
        assert [one.confidence for one in found] == pytest.approx(
            [float(r["confidence"]) for r in own], abs=1e-4
        )
    assert not any(row["prediction"] for row in rows if row["split"] == "train")


@pytest.mark.parametrize("path", ["from scratch", "frozen"])
def test_random_labels_on_copies_score_by_chance(tmp_path, pretrained, path):
    random = np.random.default_rng(0)
    for number in range(80):
        picture = Image.fromarray(random.integers(256, size=(6, 6), dtype=np.uint8)).resize((32, 32), 3)
        (folder := tmp_path / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        for quality in (70, 85, 95):
            picture.save(folder / f"{number}-{quality}.jpg", quality=quality)
    options = {"model": pretrained, "width": None, "epochs": None} if path == "frozen" else {"epochs": 12}
    run = ok.train(tmp_path / "data", out=tmp_path / "run", **QUICK | options)
    assert run.metrics["test_accuracy"] < (0.63 if path == "frozen" else 0.75)


def test_given_splits_that_overlap_are_counted_and_scored_without(data, tmp_path, capsys):
    root = shutil.copytree(data, tmp_path / "data")
    for number in range(4):
        shutil.copy(root / f"train/b/{number}.png", root / "test/b")
    shutil.copytree(data / "test/=a", root / "val/=a")
    run = ok.train(root, out=tmp_path / "run", **QUICK)
    notes, unseen = (
        capsys.readouterr().err,
        [r for r in rows_of(run) if (r["split"], r["overlap"]) == ("test", "false")],
    )
    assert "in training, which flatter the accuracy: 4" in notes
    assert "in validation, which flatter the accuracy: 10" in notes
    assert (run.metrics["test_images_in_training"], len(unseen)) == (14, 10)
    result = ok.evaluate(run, root)
    assert (result["images"], result["trained_on_and_left_out"]) == (10, 14)
    assert result["accuracy"] == run.metrics["unseen_test_accuracy"]
    assert result["accuracy"] == np.mean([row["label"] == row["prediction"] for row in unseen])


@pytest.mark.parametrize("scale", [np.uint8(1), np.float32(1), 1 / 255])
def test_evaluate_knows_training_files_as_arrays_of_any_type(run, data, scale):
    files = [*sorted(data.glob("train/b/*"))[:9], *data.glob("test/b/*")]
    result = ok.evaluate(
        run, (np.stack([np.asarray(Image.open(file)) for file in files]) * scale, ["b"] * 19)
    )
    assert (result["images"], result["trained_on_and_left_out"]) == (10, 9)


def test_standardised_floats_and_signals_are_refused(run, tmp_path):
    with pytest.raises(ok.InputError, match="Scale them"):
        ok.predict(run, np.random.default_rng(0).normal(size=(5, 8, 8, 1)))
    with pytest.raises(ok.InputError, match="signals"):
        ok.train((np.zeros((20, 12, 1000), np.uint8), np.arange(20) % 2), out=tmp_path)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda root: (root / "test/b/50.png").rename(root / "test/=a/x.png"), {}, "the labels have"),
        (
            lambda root: [(root / part / "b").rename(root / part / "c") for part in ("train", "test")],
            {},
            "names",
        ),
        (lambda root: (root / "test/b/50.png").unlink(), {}, "the test images have"),
        (lambda root: None, {"seed": 0}, "--seed 3, not 0"),
    ],
)
def test_resuming_a_finished_run_names_what_changed(run, data, tmp_path, change, options, message):
    change(root := shutil.copytree(data, tmp_path / "data"))
    with pytest.raises(ok.InputError, match=message):
        ok.train(root, out=run.path, resume=True, **options)


@pytest.mark.parametrize("name", ["model.safetensors", "seen.safetensors"])
def test_a_stretch_of_zeros_is_damage(run, data, tmp_path, name):
    path = shutil.copytree(run.path, tmp_path / "run") / name
    path.write_bytes((whole := path.read_bytes())[:-900] + bytes(800) + whole[-100:])
    with pytest.raises(ok.InputError, match=f"{name} is damaged"):
        ok.evaluate(path.parent, data)


@pytest.mark.parametrize("temperature", [0, -1])
def test_an_impossible_temperature_is_damage(run, tmp_path, temperature):
    tensors, metadata = read_tensors(run.path / "model.safetensors")
    del metadata["crc32"]
    (path := tmp_path / "model.safetensors").write_bytes(
        tensor_bytes(tensors, metadata | {"temperature": temperature})
    )
    with pytest.raises(ok.InputError, match="damaged"):
        ok.load(path)


def test_a_cut_metrics_file_is_named_and_a_private_model_stays_private(run, data, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run")
    (folder / "metrics.json").write_text('{"test_acc')
    (folder / "model.safetensors").chmod(0o600)
    with pytest.raises(ok.InputError, match=r"metrics\.json is damaged"):
        ok.train(data, out=folder, resume=True)
    ok.train(data, out=folder, overwrite=True, **QUICK)
    assert (folder / "model.safetensors").stat().st_mode & 0o777 == 0o600


def test_a_stop_during_the_report_is_finished_by_the_advice_given(run, data, tmp_path):
    options = QUICK | {"out": shutil.copytree(run.path, tmp_path / "run"), "overwrite": True, "report": True}
    with mock.patch.object(_train, "write_report", side_effect=KeyboardInterrupt):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt, match="add --resume"):
            ok.train(data, **options)
    files = {path.name for path in ok.train(data, resume=True, **options).path.iterdir()}
    assert ("report.html" in files, "resume.pt" in files) == (True, False)


def test_a_run_finishes_when_no_one_reads_its_output(data, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["train", data, "--out", tmp_path, "--width", "0.06", "--epochs", "1", "--no-report"]
    subprocess.run([sys.executable, "-m", "orthokit", *arguments], stdout=writer, stderr=writer, check=True)
    os.close(writer)
    assert json.loads((tmp_path / "metrics.json").read_text())["images"]["test"] == 20


def test_a_run_with_no_validation_is_calibrated_and_does_not_judge_that(data, tmp_path):
    run = ok.train(data, out=tmp_path, validation=0, **QUICK)
    assert (ok.load(run).spec.temperature != 1, run.metrics["calibration_error"]) == (True, None)


def test_a_dataset_of_twelve_bit_pictures_keeps_their_range_for_prediction(digits, tmp_path):
    images, labels = (part[digits[1] < 3][:90] for part in digits)
    pictures = [Image.fromarray(np.uint16(4095 * image[0])) for image in images]
    run = ok.train(StackDataset(pictures, labels.tolist()), out=tmp_path, **QUICK)
    classifier = ok.load(run)
    assert classifier.spec.mean[0] == pytest.approx(images.mean().item(), abs=0.02)
    torch.testing.assert_close(
        *map(classifier.probabilities, (pictures, images.mul(255).round().byte())), atol=0.02, rtol=0
    )


def test_letter_case_hides_no_class_and_paths_do_not_depend_on_where_we_stand(
    run, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "copy")
    again = ok.train("copy", **QUICK | {"epochs": 0})
    assert {row["path"] for row in rows_of(again)} == {row["path"] for row in rows_of(run)}
    (tmp_path / "copy/test/b").rename("copy/test/B")
    assert ok.evaluate(run, "copy/test")["images"] == 20


def test_running_out_of_memory_is_named_as_that(data, tmp_path, capsys):
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    with mock.patch("torch.nn.Conv2d.forward", side_effect=error), pytest.raises(SystemExit):
        main(["train", str(data), "--out", str(tmp_path)])
    assert "Out of memory" in capsys.readouterr().err


def test_float32_means_float32_in_the_optimiser_too(data, tmp_path):
    with (
        mock.patch.object(_muon, "has_fast_bfloat16", return_value=True),
        mock.patch.object(_muon, "orthogonalised", side_effect=_muon.orthogonalised) as iterations,
    ):
        ok.train(data, out=tmp_path, precision="float32", **QUICK)
    assert {call.args[0].dtype for call in iterations.call_args_list} == {torch.float32}


def test_a_model_too_large_for_onnx_is_sent_to_the_other_format(run, tmp_path):
    with (
        mock.patch("orthokit.inference._export._MOST_ONNX_BYTES", 100),
        pytest.raises(ok.InputError, match="pt2"),
    ):
        ok.export(run, tmp_path / "model.onnx")
