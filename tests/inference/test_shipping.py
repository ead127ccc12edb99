"""Predicting and exporting."""

import csv
import io
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import orthokit as ok
from orthokit.cli import main

QUICK = {"width": 0.125, "epochs": 2, "report": False, "progress": False}


@pytest.fixture(scope="module")
def photos(tmp_path_factory, write_folder):
    return write_folder(tmp_path_factory.mktemp("photos"), {"zéro": 0, "one": 1, "two": 2}, count=20)


@pytest.fixture(scope="module")
def run(tmp_path_factory, photos):
    return ok.train(
        photos, out=tmp_path_factory.mktemp("run"), head="code", tta=True, flip=True, size=12, **QUICK
    )


def test_exported_files_give_our_probabilities_and_carry_the_classes(run, photos, tmp_path):
    files = sorted(photos.glob("*/*.png"))
    images = np.stack([np.asarray(Image.open(file), np.float32)[None] / 255 for file in files])
    ours = ok.load(run, "cpu").probabilities(files)
    session = onnxruntime.InferenceSession(ok.export(run, tmp_path / "model.onnx"))
    program = torch.export.load(
        ok.export(run, tmp_path / "model.pt2"), extra_files=(extra := {"classes": ""})
    )
    for count in (1, len(files)):
        np.testing.assert_allclose(session.run(None, {"images": images[:count]})[0], ours[:count], atol=1e-4)
        torch.testing.assert_close(
            program.module()(torch.from_numpy(images[:count]))[0], ours[:count], atol=1e-4, rtol=0
        )
    for metadata in (session.get_modelmeta().custom_metadata_map, extra):
        assert json.loads(metadata["classes"]) == ["one", "two", "zéro"]
    assert not any(os.fsencode(Path(ok.__file__).parent) in file.read_bytes() for file in tmp_path.iterdir())
    with pytest.raises(ok.InputError, match="--overwrite"):
        ok.export(run, tmp_path / "model.onnx")


def test_the_top_classes_come_in_order(run, photos):
    classifier = ok.load(run)
    found = classifier.predict([photos / "one", photos / "two/0.png"], top=2)
    values, indices = classifier.probabilities([photos / "one", photos / "two/0.png"]).topk(2)
    assert [one.label for one in found] == [classifier.classes[index] for index in indices.flatten()]
    assert [one.confidence for one in found] == pytest.approx(values.flatten().tolist())
    assert [one.path for one in found[-2:]] == [photos / "two/0.png"] * 2


def test_bfloat16_keeps_two_digits(run, photos):
    exact, halved = (ok.load(run, precision=one).probabilities(photos) for one in ("float32", "bfloat16"))
    assert 0 < (exact - halved).abs().max() < 0.02


def test_an_unreadable_file_costs_none_of_the_others(run, tmp_path, write_folder, capsys):
    write_folder(tmp_path, {"one": 1, "two": 2}, count=10)
    (tmp_path / "one/00.png").write_text("not a picture")
    with pytest.raises(SystemExit) as stop:
        main(["predict", str(run.path), str(tmp_path)])
    output = capsys.readouterr()
    rows = list(csv.DictReader(output.out.splitlines()))
    assert (stop.value.code, len(rows), "00.png" in output.err) == (2, 20, True)
    assert np.mean([Path(row["path"]).parent.name == row["label"] for row in rows]) > 0.8
    assert ok.load(run).evaluate(tmp_path, skip_unreadable=True)["images"] > 0


def test_training_names_what_it_skipped_and_what_it_was_tested_on(tmp_path, write_folder, capsys):
    write_folder(tmp_path / "data/train", {"a": 0, "b": 1})
    write_folder(tmp_path / "data/test", {"a": 0, "b": 1}, count=4, skip=11)
    (tmp_path / "data/train/a/bad.jpg").touch()
    with pytest.raises(ok.InputError, match=r"(?s)--skip-unreadable.*bad\.jpg"):
        ok.train(tmp_path / "data", out=tmp_path / "run", **QUICK)
    metrics = ok.train(
        tmp_path / "data", out=tmp_path / "run", skip_unreadable=True, validation=0, **QUICK
    ).metrics
    assert (metrics["images"]["train"], metrics["unreadable_images"], metrics["test_images_in_training"]) == (
        24,
        1,
        2,
    )
    notes = capsys.readouterr().err
    assert "bad.jpg" in notes
    assert str(tmp_path / "data/test/b/11.png") in notes


def test_whatever_a_service_holds_gives_the_files_answer(run, photos):
    classifier, file = ok.load(run), photos / "two/0.png"
    array = np.array(image := Image.open(file))
    forms = [
        *(str(file), file.read_bytes(), io.BytesIO(file.read_bytes()), image, image.convert("RGBA")),
        *(
            array,
            array / 255,
            np.dstack([array] * 3),
            torch.tensor(array)[None],
            torch.tensor(array / 255).half(),
        ),
    ]
    wanted = classifier.probabilities(file)
    for form in forms:
        torch.testing.assert_close(classifier.probabilities(form), wanted, atol=2e-3, rtol=0)
    forms[2].seek(0)
    torch.testing.assert_close(
        classifier.probabilities(forms), wanted.expand(len(forms), -1), atol=2e-3, rtol=0
    )
    path, label, confidence = prediction = classifier.predict(image)[0]
    assert (path, label, confidence, prediction.radius) == (None, "two", pytest.approx(wanted.max()), None)
    assert pickle.loads(pickle.dumps(prediction)).unknown is False
    with pytest.raises(ok.InputError, match="not dict"):
        classifier.predict([{}])


def test_an_embedding_is_what_the_head_reads(run, photos):
    classifier = ok.load(run, "cpu")
    scores = ok.to_linear(classifier.model[-1])(classifier.embed(photos)) / classifier.spec.temperature
    known = torch.tensor([not one.unknown for one in classifier.predict(photos)])
    torch.testing.assert_close(
        scores.softmax(1)[known], classifier.probabilities(photos)[known], atol=1e-4, rtol=0
    )


def test_blank_frames_and_noise_are_unknown_everywhere(run, photos, tmp_path, capsys):
    shutil.copytree(photos / "one", tmp_path / "data/one")
    (junk := tmp_path / "data/junk").mkdir()
    Image.new("L", (8, 8), 200).save(junk / "blank.png")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)).save(
        junk / "noise.png"
    )
    (junk / "notes.txt").write_text("not an image")
    main(["predict", str(run.path), str(junk)])
    output = capsys.readouterr()
    rows = list(csv.DictReader(output.out.splitlines()))
    assert [(row["unknown"], float(row["confidence"]) < 0.4) for row in rows] == [("true", True)] * 2
    assert "notes.txt" in output.err
    assert ok.evaluate(run, tmp_path / "data")["other_classes"] == {
        "names": ["junk"],
        "images": 2,
        "flagged_unknown": 2,
    }
    session = onnxruntime.InferenceSession(ok.export(run, tmp_path / "model.onnx"))
    files = [*junk.glob("*.png"), photos / "two/0.png"]
    images = ok.export_input(files, session.get_modelmeta().custom_metadata_map["input"])
    assert session.run(["unknown"], {"images": images})[0].tolist() == [True, True, False]
    assert session.run(["unknown"], {"images": images * np.nan})[0].all()
    one = np.dstack([np.array(Image.open(files[-1]))] * 3)
    assert np.array_equal(
        ok.export_input(one, session.get_modelmeta().custom_metadata_map["input"]), images[-1:]
    )


def test_a_network_trained_from_scratch_flags_another_kind_of_image(digits, write_folder, tmp_path):
    data = write_folder(tmp_path / "data", {"zero": 0, "one": 1, "two": 2}, count=100)
    classifier = ok.load(ok.train(data, out=tmp_path / "run", **QUICK), "cpu")
    new = torch.cat([digits[0][digits[1] == digit][100:] for digit in range(3)])
    known, negatives = (np.mean([one.unknown for one in classifier.predict(x)]) for x in (new, 1 - new))
    assert known < 0.1
    assert negatives > 0.95
