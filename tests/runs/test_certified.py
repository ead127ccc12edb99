"""``--certify``, from the command to the export."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn.functional import normalize

import orthokit as ok
from orthokit.cli import main

RADIUS = 64 / 255


@pytest.fixture(scope="module")
def folder(tmp_path_factory, write_folder):
    return write_folder(tmp_path_factory.mktemp("images"), {"0": 0, "1": 1, "4": 4}, count=100)


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    main(["train", str(folder), "--out", str(out), "--certify", "64/255", "--epochs", "12", "--width", "0.5"])
    return ok.Run(out, json.loads((out / "metrics.json").read_text()))


def test_the_run_is_certified_with_a_bound_of_one(run, folder):
    metrics, result = run.metrics, ok.evaluate(run, folder)
    assert metrics["lipschitz_bound"] == pytest.approx(1, abs=0.02)
    assert metrics["test_accuracy"] >= metrics["certified_accuracy"] == result["certified_accuracy"] > 0.8
    curve = list(result["certified_accuracy_by_radius"].values())
    assert (curve[0], curve) == (result["accuracy"], sorted(curve, reverse=True))
    assert curve[-1] < curve[0]
    assert "Certified robustness" in (run.path / "report.html").read_text("utf-8")
    assert "Lipschitz bound is" in repr(ok.inspect(run))


def test_no_attack_succeeds_inside_a_radius_and_one_does_outside(run, digits):
    classifier, images = ok.load(run, "cpu"), digits[0][digits[1] == 4][-40:]
    found = classifier.predict(images)
    labels = torch.tensor([classifier.classes.index(one.label) for one in found])
    radii = torch.tensor([one.radius for one in found])

    def attacked(factor):
        change = torch.zeros_like(images, requires_grad=True)
        for _ in range(40):
            logits = classifier.model(classifier.normaliser(255 * (images + change).movedim(1, 3)))
            margins = logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -1e9).amax(
                1
            )
            (gradient,) = torch.autograd.grad(margins.sum(), change)
            step = change.flatten(1) - 0.2 * factor * radii[:, None] * normalize(gradient.flatten(1))
            change.data = (factor * radii[:, None] * normalize(step)).view_as(images)
        return (margins < 0).float().mean()

    assert (attacked(0.999), attacked(3)) == (0, 1)


def test_predict_and_the_export_give_each_radius(run, folder, tmp_path, capsys):
    files = sorted(folder.glob("1/1*.png"))
    main(["predict", str(run.path), *map(str, files), "--top", "2"])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence", "unknown", "radius"]
    assert {float(row["radius"]) for row in rows[1::2]} == {0}
    session = onnxruntime.InferenceSession(ok.export(run, tmp_path / "model.onnx"))
    images = ok.export_input(files, session.get_modelmeta().custom_metadata_map["input"])
    (radii,) = session.run(["radius"], {"images": images})
    np.testing.assert_allclose(radii, [float(row["radius"]) for row in rows[::2]], atol=1e-4)
    assert np.median(radii) > RADIUS


def test_the_stored_options_repeat_it(run, folder, tmp_path):
    again = ok.train(folder, out=tmp_path, report=False, progress=False, **ok.load(run).options)
    assert again.metrics["certified_accuracy"] == pytest.approx(run.metrics["certified_accuracy"], abs=0.02)


@pytest.mark.parametrize(
    "options", [{"tta": True}, {"model": "swift"}, {"members": 2}, {"weight_decay": 0.1}], ids=str
)
def test_what_would_void_the_proof_is_refused(run, folder, tmp_path, options):
    with pytest.raises(ok.InputError, match="does not go with --certify"):
        ok.train(folder, out=tmp_path, certify=RADIUS, **options)
    with pytest.raises(ok.InputError, match="float32"):
        ok.load(run, precision="bfloat16")
