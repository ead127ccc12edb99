import csv
import runpy
from pathlib import Path
from unittest import mock

import pytest

import orthokit as ok

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_own_loop():
    assert runpy.run_path(str(EXAMPLES / "own_loop.py"))["accuracy"] > 0.9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["with_lightning.py", "with_accelerate.py"])
def test_the_attached_penalty_acts_inside_a_framework(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    penalised = runpy.run_path(str(EXAMPLES / name))
    with mock.patch.object(ok.OrthogonalityPenalty, "attach"):
        plain = runpy.run_path(str(EXAMPLES / name))
    assert penalised["after"] < min(penalised["before"], plain["after"]) / 5


def test_with_timm():
    assert runpy.run_path(str(EXAMPLES / "with_timm.py"))["accuracy"] > 0.85


def test_signals():
    found = runpy.run_path(str(EXAMPLES / "signals.py"))
    assert found["baseline"].mean() > 60
    assert 0 < found["difference"].reach < 5


def test_with_tensorboard(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    history = runpy.run_path(str(EXAMPLES / "with_tensorboard.py"))["run"].path / "history.csv"
    logged = [
        event.value for event in EventAccumulator("runs/tensorboard").Reload().Scalars("validation_loss")
    ]
    rows = csv.DictReader(history.read_text().splitlines())
    assert logged == pytest.approx([float(row["validation_loss"]) for row in rows])
    assert len(logged) == 3
