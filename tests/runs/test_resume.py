import errno
import os
import random
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import orthokit as ok
from orthokit.runs import claim
from orthokit.training._step import Step

QUICK = {"width": 0.0625, "epochs": 3, "save_every": 0, "device": "cpu", "report": False, "progress": False}


def weights(folder):
    return load_file(os.fspath(folder) + "/model.safetensors")


def interrupted(after, **options):
    calls, step = iter(range(after)), Step.__call__

    def counted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return step(*arguments)

    with mock.patch.object(Step, "__call__", counted), pytest.raises(KeyboardInterrupt, match="--resume"):
        ok.train("digits", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"head": "code", "members": 2, "penalty": "srip", "flip": True, "cutout": 2},
        {"optimizer": "sgd", "keep": "best", "head": "linear"},
        {
            "model": "squeezenet1_1",
            "pretrained": False,
            "width": None,
            "size": 20,
            "share": 0.3,
            "batch_size": 16,
            "epochs": 2,
            "optimizer": "adam",
        },
    ],
    ids=["ensemble", "sgd", "dropout"],
)
def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, options):
    unbroken = ok.train("digits", out=tmp_path / "unbroken", **QUICK | options | {"save_every": 99})
    local = {
        "out": tmp_path / "broken",
        "resume": True,
        "save_every": 0.01,
        "device": "cpu",
        "progress": False,
    }
    interrupted(0, **QUICK | options | local)
    for steps in (21, 9):
        interrupted(steps, **local)
    run = ok.train("digits", report=False, **local)
    torch.testing.assert_close(weights(run), weights(unbroken), rtol=0, atol=0)
    assert run.metrics | {"seconds": 0} == unbroken.metrics | {"seconds": 0}
    assert {path.name for path in run.path.iterdir()} == {path.name for path in unbroken.path.iterdir()}


# One process forks each attempt, so that a kill lands in the run and not in an import.
KILLER = """
import os, random, signal, sys, time
import orthokit as ok

options = {options} | {{"epochs": 6}}
ok.train("digits", out=sys.argv[1] + "/warm", **options | {{"epochs": 1}})
start = time.perf_counter()
ok.train("digits", out=sys.argv[1] + "/unbroken", **options)
took, chance, kills, rounds = time.perf_counter() - start, random.Random(0), 0, 0
while kills < 20:
    rounds += 1
    while True:
        if not (child := os.fork()):
            ok.train("digits", out=f"{{sys.argv[1]}}/broken-{{rounds}}", resume=True, **options)
            os._exit(0)
        if kills < 20:
            time.sleep(chance.uniform(0, took / 3))
            os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        if status == 0:
            break
        kills += 1
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_run_killed_at_twenty_random_moments_ends_as_an_unbroken_one(tmp_path):
    alone = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, "-c", KILLER.format(options=QUICK), tmp_path], check=True, env=alone, timeout=300
    )
    folders = list(tmp_path.glob("broken-*"))
    assert folders
    for folder in folders:
        torch.testing.assert_close(weights(folder), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_ctrl_c_says_how_to_continue(tmp_path):
    command = [sys.executable, "-m", "orthokit", "train", "digits", "--out", tmp_path, "--epochs", "9999"]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(
        [*command, "--save-every", "0"], stderr=subprocess.PIPE, text=True, preexec_fn=restore
    ) as process:
        while process.poll() is None and not any(
            file.stat().st_size > 10**5 for file in tmp_path.glob("resume.pt")
        ):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert message.endswith(f"Interrupted.\nTo continue, add --resume --out {tmp_path}\n")


def test_a_full_disk_leaves_the_last_good_state(tmp_path):
    full = [None] * 9 + [OSError(errno.ENOSPC, "No space left on device")]
    with mock.patch("os.fsync", side_effect=full), pytest.raises(OSError, match=r"No space.*resume\.pt"):
        ok.train("digits", out=tmp_path / "run", **QUICK)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["resume.pt"]
    runs = [ok.train("digits", out=tmp_path / name, resume=True, **QUICK) for name in ("run", "fresh")]
    torch.testing.assert_close(*map(weights, runs), rtol=0, atol=0)


def test_resuming_refuses_other_options_other_data_and_a_damaged_state(tmp_path, digits):
    interrupted(3, out=tmp_path, **QUICK)
    for data, options, message in [
        ("digits", {}, "unfinished run. Pass --resume"),
        ("digits", {"resume": True, "epochs": 9}, "--epochs 3, not 9"),
        ([part[:999] for part in digits], {"resume": True}, "other data"),
    ]:
        with pytest.raises(ok.InputError, match=message):
            ok.train(data, out=tmp_path, **QUICK | options)
    state = (tmp_path / "resume.pt").read_bytes()
    for damage in (
        lambda path: path.write_bytes(state[:999]),
        lambda path: path.write_bytes(state[:20000] + bytes(3000) + state[23000:]),
        lambda path: torch.save(random.Random(), path),
    ):
        damage(tmp_path / "resume.pt")
        with pytest.raises(ok.InputError, match="damaged"):
            ok.train("digits", out=tmp_path, resume=True, **QUICK)


def test_resuming_a_finished_run_changes_nothing(tmp_path):
    run = ok.train("digits", out=tmp_path, **QUICK | {"epochs": 1})
    assert ok.train("digits", out=tmp_path, resume=True).metrics == run.metrics


def test_two_runs_cannot_share_a_folder(tmp_path):
    with claim(tmp_path, "digits"), pytest.raises(ok.InputError, match="Another run"):
        ok.train("digits", out=tmp_path, **QUICK)
