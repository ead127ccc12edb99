"""A head on a frozen body, and updating a run."""

import csv
import os
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import orthokit as ok
from orthokit.cli import main
from orthokit.inference import read_tensors
from orthokit.training import _frozen

QUIET = {"precision": "float32", "report": False, "progress": False}


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    """Real photos: random parts of two scenes in grey, each class at any brightness."""
    root, random = tmp_path_factory.mktemp("crops"), np.random.default_rng(0)
    temple, flower = (Image.fromarray(photo).convert("L") for photo in load_sample_images().images)
    for name, photo, (left, top) in (("roofs", temple, (60, 90)), ("petals", flower, (190, 110))):
        (root / name).mkdir()
        for number in range(10):
            x, y = (random.integers(90, size=2) + np.array([left, top])).tolist()
            part = np.asarray(photo.crop((x, y, x + 130, y + 130)).rotate(90 * number), float)
            part = (part - part.mean()) / part.std() * random.uniform(20, 50) + random.uniform(90, 160)
            Image.fromarray(np.uint8(part.clip(0, 255))).save(root / name / f"{number}.png")
    return root


@pytest.mark.parametrize("options", [{}, {"model": "resnet18.a1_in1k", "size": 96, "epochs": 1}], ids=str)
def test_published_weights_classify_grey_photos_and_reload_offline(crops, tmp_path, options):
    try:
        run = ok.train(crops, out=tmp_path, progress=False, **options)
    except ok.InputError as error:
        if "Could not download" not in str(error) or os.environ.get("CI"):
            raise
        pytest.skip("needs the network")
    assert run.metrics["test_accuracy"] >= 0.95
    with mock.patch("socket.socket.connect", side_effect=AssertionError):
        classifier = ok.load(run)
    assert (classifier.options["model"], classifier.options["pretrained"]) == (
        options.get("model", "dinov2-small"),
        True,
    )
    known = classifier.predict(crops)
    assert [one.label for one in known] == [one.path.parent.name for one in known]
    assert all(
        one.unknown
        for one in classifier.predict([Image.new("L", (130, 130), 90), Image.effect_noise((130, 130), 60)])
    )
    assert ("Spectra" in (run.path / "report.html").read_text("utf-8")) == bool(options)
    if options:  # Fine-tuning keeps the published statistics.
        import timm

        published = timm.create_model(options["model"], pretrained=True)
        assert torch.equal(classifier.model.bn1.running_mean.cpu(), published.bn1.running_mean)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, write_folder):
    return write_folder(tmp_path_factory.mktemp("images"), {"eight": 8, "five": 5, "three": 3}, count=20)


@pytest.fixture(scope="module")
def run(folder, pretrained, tmp_path_factory):
    return ok.train(folder, out=tmp_path_factory.mktemp("run"), model=pretrained, **QUIET)


def test_every_image_is_learnt_from_and_scored_by_a_head_without_it(run, folder, pretrained):
    rows = list(csv.DictReader((run.path / "predictions.csv").read_text().splitlines()))
    assert (run.metrics["cross_validated"], run.metrics["images"]) == (
        True,
        {"train": 60, "val": 0, "test": 60},
    )
    assert np.mean([row["label"] == row["prediction"] for row in rows]) == run.metrics["test_accuracy"] > 0.85
    fitted = ok.predict(run, [folder / row["path"] for row in rows], model=pretrained)
    assert np.mean([one.confidence for one in fitted]) > np.mean([float(row["confidence"]) for row in rows])


def test_ten_updates_equal_one_joint_run(pretrained, tmp_path, write_folder, digits):
    model = torch.nn.Sequential(*pretrained)
    model.pretrained_cfg = {
        "mean": (0.3,),
        "std": (0.37,),
        "input_size": (1, 8, 8),
    }  # As a published model has, whatever the data.
    parts = [
        ({"z": 0, "y": 1}, 0),
        *(({f"class {d}": d}, 0) for d in range(9, 1, -1)),
        ({"y": 1}, 8),
        ({"z": 0}, 4),
    ]
    for number, (classes, skip) in enumerate(parts):
        write_folder(tmp_path / "all", classes, 8, skip)
        new, options = (
            write_folder(tmp_path / f"part{number}", classes, 8, skip),
            {"model": model, "report": False},
        )
        options["out"] = tmp_path / f"run{number}"
        last = ok.update(last, new, **options) if number else ok.train(new, **options | QUIET)  # noqa: F821
    joint = ok.train(tmp_path / "all", out=tmp_path / "joint", model=model, **QUIET)
    found, wanted = (ok.predict(one, digits[0][-200:], model=model) for one in (last, joint))
    assert [(one.label, one.unknown) for one in found] == [(one.label, one.unknown) for one in wanted]
    assert [one.confidence for one in found] == pytest.approx([one.confidence for one in wanted], abs=1e-3)
    assert last.metrics["test_accuracy"] == joint.metrics["test_accuracy"]
    assert ok.evaluate(last, tmp_path / "all", model=model)["scored"] == "training images only"


def test_corrected_labels_cost_no_features_and_the_old_run_stays(run, folder, pretrained, tmp_path, capsys):
    before = {path.name: path.read_bytes() for path in run.path.iterdir()}
    shutil.copytree(folder / "five", tmp_path / "data/cinq")
    with mock.patch.object(_frozen, "score", side_effect=AssertionError):
        new = ok.update(run, tmp_path / "data", out=tmp_path / "new", model=pretrained)
    assert (new.metrics["classes"], new.metrics["images"]["train"]) == (["eight", "three", "cinq"], 60)
    assert re.search(
        r"(?s)'cinq'.*dropped.*'five'.*New images: 0. Labels corrected: 20", capsys.readouterr().err
    )
    assert ok.predict(new, folder / "five/0.png", model=pretrained)[0].label == "cinq"
    for options, message in (
        ({"out": run.path, "overwrite": True}, "never alters"),
        ({"size": 20}, "--size"),
    ):
        with pytest.raises(ok.InputError, match=message):
            ok.update(run, tmp_path / "data", model=pretrained, **options)
    assert {path.name: path.read_bytes() for path in run.path.iterdir()} == before


def test_copies_that_come_in_an_update_are_held_out_with_their_originals(pretrained, tmp_path):
    random = np.random.default_rng(0)
    for number in range(40):
        picture = Image.fromarray(random.integers(256, size=(6, 6), dtype=np.uint8)).resize((32, 32), 3)
        for part, quality in (("first", 95), ("second", 80)):
            (place := tmp_path / part / str(number % 2)).mkdir(parents=True, exist_ok=True)
            picture.save(place / f"{number}.jpg", quality=quality)
    first = ok.train(tmp_path / "first", out=tmp_path / "a", model=pretrained, **QUIET)
    second = ok.update(first, tmp_path / "second", out=tmp_path / "b", model=pretrained, report=False)
    assert len(read_tensors(second.path / "features.safetensors")[0]["groups"].unique()) == 40


def test_a_trained_network_needs_every_class_and_is_tested_on_new_images_only(
    folder, tmp_path, write_folder, capsys
):
    old = ok.train(folder, out=tmp_path / "old", width=0.125, epochs=5, **QUIET)
    with pytest.raises(ok.InputError, match=r"would forget.*'eight'"):
        ok.update(old, write_folder(tmp_path / "more", {"zero": 0}, count=40), out=tmp_path / "new")
    write_folder(tmp_path / "more", {"eight": 8, "five": 5, "three": 3}, count=40)
    main(["update", str(old.path), str(tmp_path / "more"), "--out", str(tmp_path / "new"), "--epochs", "5"])
    before, after = (
        {
            row["path"]: row
            for row in csv.DictReader((tmp_path / name / "predictions.csv").read_text().splitlines())
        }
        for name in ("old", "new")
    )
    tested = [row for row in after.values() if row["split"] == "test"]
    assert {before.get(row["path"], row)["split"] for row in tested} == {"test"}
    assert np.mean([row["label"] == row["prediction"] for row in tested]) > 0.85
    assert ok.load(tmp_path / "new").classes == ["eight", "five", "three", "zero"]
