import csv
import json
import os
import platform
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import orthokit as ok
from orthokit.cli import _threads, main


def test_train_then_predict_in_a_new_process_agree(tmp_path, write_folder, capsys):
    classes = {"=1+1": 3, "<b>x<b>": 8, "café, noir": 9}
    write_folder(tmp_path / "data/train", classes, count=20)
    write_folder(tmp_path / "data/test", classes, count=30, skip=100)
    run = tmp_path / "run"
    main(["train", str(tmp_path / "data"), "--out", str(run), "--width", "0.25", "--epochs", "5"])
    accuracy = json.loads((run / "metrics.json").read_text())["test_accuracy"]
    assert f"{accuracy:.2%}" in capsys.readouterr().out
    command = [sys.executable, "-m", "orthokit", "predict", run, tmp_path / "data/test"]
    rows = list(csv.DictReader(subprocess.check_output(command, encoding="utf-8").splitlines()))
    assert {row["label"] for row in rows} == {"'=1+1", "<b>x<b>", "café, noir"}
    assert np.mean([row["path"].split("/")[-2] == row["label"].lstrip("'") for row in rows]) == accuracy
    main(["evaluate", str(run), str(tmp_path / "data")])
    assert json.loads(capsys.readouterr().out)["accuracy"] == accuracy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere", "nowhere does not exist"),
        ("train empty", "no class folders"),
        ("train single", "one class only, 'cat'"),
        ("train single/cat/0.png", "neither a folder"),
        ("train digits --hed code", "--hed"),
        ("train digits --head fancy", "--head"),
        ("train digits --epochs -1", "--epochs"),
        ("train digits --epochs 0.5", "whole number"),
        ("train digits --members 1000000000", "from 1 to 64"),
        ("train digits --certify 36/0", "--certify must be a positive number"),
        ("inspect swift --size -4", "--size -4"),
        ("train digits --model gone.py:net", "a file that exists"),
        ("train digits --rate nan", "--rate"),
        ("train digits --head linear --beta 0.5", "--beta needs --head code"),
        ("train digits --head code --codes kasami --code-length 15 --no-progress", "4 codes"),
        ("train digits --model resnet19", "resnet18"),
        ("train digits --model resnet18 --init lsuv", "--no-pretrained"),
        ("train digits --model alexnet --no-pretrained --no-progress", "--size"),
        ("train digits --device tpu", "--device"),
        ("train digits --out single/cat/0.png", "is a file"),
        ("predict empty single", "model.safetensors does not exist"),
        ("codes gold --classes 1", "at least 2"),
        ("compare digits --beta 0.5", "compare sets --beta"),
        ("train digits --resume", "needs --out"),
        ("export empty model.tflite", "does not exist"),
        ("inspect runs/gone", "is not a run"),
        ("reproduce ocl-acuracy", "ocl-accuracy"),
        ("trian", "train"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(
    tmp_path, monkeypatch, write_folder, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_folder(tmp_path / "single", {"cat": 0})
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    output = capsys.readouterr()
    assert (stop.value.code, output.out, output.err.count("\n")) == (2, "", 1)
    assert message in output.err
    assert not list(tmp_path.glob("runs/*"))


def test_codes_are_printed_and_saved_but_never_over_a_file(tmp_path, capsys):
    arguments = ["codes", "kasami", "--classes", "4", "--out", str(tmp_path / "codes.csv")]
    main(arguments)
    printed = capsys.readouterr().out
    assert "++++-+-++--+---" in printed
    assert "-0.3333" in printed
    np.testing.assert_array_equal(np.loadtxt(arguments[-1], delimiter=","), ok.codebook(4, family="kasami"))
    with pytest.raises(SystemExit):
        main(arguments)


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("from orthokit.cli import main; main(['train', '--help'])", "torch"),
        (
            "import orthokit as ok, torch; model = ok.CodeHead(4, 3); ok.init.from_data_; "
            "ok.CodeLoss(model); ok.OrthogonalityPenalty(model)().backward()",
            "timm scipy sklearn PIL rich torch._dynamo",
        ),
    ],
)
def test_heavy_imports_wait_until_they_are_needed(code, unwanted):
    listing = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert not set(unwanted.split()) & set(listing.splitlines()[-1].split())


def test_the_command_leaves_busy_cores_alone_and_takes_them_back(monkeypatch):
    # Seconds passed, used by us and idle, on four cores: others take 3.2, then none, then too briefly.
    times = [(0, 0, 0), (10, 5, 3), (20, 15, 33), (20.1, 15, 33), (30, 15, 33)]
    monkeypatch.delenv("OMP_NUM_THREADS")
    with (
        mock.patch.object(_threads, "_times", side_effect=times),
        mock.patch.multiple("torch", get_num_threads=lambda: 3, set_num_threads=(chosen := mock.Mock())),
    ):
        budget = _threads.ThreadBudget()
        for _ in range(3):
            budget()
        monkeypatch.setenv("OMP_NUM_THREADS", "3")
        budget()
    assert [call.args[0] for call in chosen.call_args_list] == [1, 3]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_commands_process_keeps_freed_memory_for_the_next_step():
    script = """
import resource, sys
from orthokit import cli
if sys.argv[1] == "command":
    cli.main = lambda: None
    cli.run()
for step in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [bytearray(2**24) for _ in range(8)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    untuned = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    faults = {
        kind: int(subprocess.check_output([sys.executable, "-c", script, kind], env=untuned))
        for kind in ("command", "library")
    }
    assert 10 * faults["command"] < faults["library"]
