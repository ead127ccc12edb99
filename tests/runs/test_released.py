"""Folders that version 0.2.0 wrote."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import orthokit as ok
from orthokit.data import Part, open_source
from orthokit.experiments import _trials

QUIET = {"device": "cpu", "report": False, "progress": False}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version_0_2"), tmp_path / "stored")


def test_an_unfinished_run_ends_as_the_finished_one_did(stored):
    run = ok.train("digits", out=stored / "unfinished", resume=True, **QUIET)
    found, wanted = (load_file(stored / name / "model.safetensors") for name in ("unfinished", "finished"))
    torch.testing.assert_close({name: found[name] for name in wanted}, wanted, atol=0.02, rtol=0.02)
    assert ok.train("digits", out=run.path, resume=True, **QUIET).metrics == run.metrics


def test_a_finished_run_resumes_only_on_its_own_data(stored):
    folder, source = stored / "finished", open_source("digits")
    metrics = json.loads((folder / "metrics.json").read_text())
    assert ok.train("digits", out=folder, resume=True, **QUIET).metrics == metrics
    source.parts["test"] = Part(source.parts["test"].images, np.roll(source.parts["test"].labels, 1))
    with pytest.raises(ok.InputError, match="their labels"):
        ok.train(source, out=folder, resume=True, **QUIET)


def test_a_finished_run_still_knows_its_images_and_claims_no_unknown_ones(stored):
    classifier, train = ok.load(stored / "finished"), open_source("digits").parts["train"]
    assert classifier.evaluate((train.images, train.labels))["scored"] == "training images only"
    assert classifier.predict(train.images[:1])[0].unknown is None
    assert classifier.embed(train.images[:2]).shape == (2, 8)


@pytest.mark.usefixtures("brief_sup_walsh")
def test_a_comparison_takes_up_its_saved_runs(stored):
    options = {"epochs": 1, "width": 0.03, "share": 0.2, "precision": "float32", "seeds": 2, "minutes": 30}
    with mock.patch.object(_trials, "_trial", side_effect=_trials._trial) as trial:
        comparison = ok.compare("digits", out=stored / "comparison", **options, **QUIET)
    assert (len(comparison.arms), trial.call_count) == (6, 6 * 7 - 39)
