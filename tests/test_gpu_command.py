"""benchmarks/gpu.py keeps what each part printed, however the part ends."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("gpu")


def test_parts_are_saved_stopped_and_not_repeated(gpu, monkeypatch, tmp_path):
    programs = {"bad": "print(6 * 7); 1 / 0", "good": "print(7 * 8)", "slow": "import time; time.sleep(99)"}
    monkeypatch.setattr(gpu, "PARTS", {name: gpu.Part(f"-c '{code}'") for name, code in programs.items()})
    command = ["gpu.py", "--rehearse", "--out", str(tmp_path), "--only"]
    for chosen in (["bad", "good"], ["good", "slow", "--minutes", "0.03"]):
        monkeypatch.setattr(sys, "argv", command + chosen)
        assert gpu.main()
    statuses = json.loads((tmp_path / "rehearsal.json").read_text())
    assert statuses == {"bad": "failed", "good": "finished", "slow": "out of time"}
    lines = (tmp_path / "report.md").read_text().splitlines()
    assert lines.count("42") == lines.count("56") == 1


def test_packed_images_come_back_in_their_places(gpu):
    colours = np.random.default_rng(0).integers(256, size=(300, 4, 4, 3), dtype=np.uint8)
    images = colours.repeat(8, 1).repeat(8, 2)
    np.testing.assert_allclose(gpu.gpu_data.from_sheet(gpu.gpu_data.to_sheet(images)), images, atol=3)
