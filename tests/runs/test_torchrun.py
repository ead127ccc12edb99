import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import orthokit as ok

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def test_two_processes_match_one_at_the_same_global_batch(tmp_path):
    # The model has no batch norm. Its batches of 63 are shared unevenly, as are the 359 test images.
    (tmp_path / "run.toml").write_text(
        "model = 'test_convnext'\npretrained = false\nsize = 32\noptimizer = 'sgd'\nrate = 0.01\n"
        "epochs = 1\nhead = 'code'\npenalty = 'conv'\nbatch-size = 63\nprecision = 'float32'\n"
        "report = false\ndevice = 'cpu'"
    )
    command = [
        "--standalone",
        "--nproc-per-node",
        "2",
        "-m",
        "orthokit",
        "train",
        "digits",
        "--config",
        "run.toml",
    ]
    result = subprocess.run(
        [*TORCHRUN, *command], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("Test accuracy"), result.stderr.count("10 classes")) == (1, 1)
    (folder,) = (tmp_path / "runs").iterdir()
    alone = ok.train("digits", config=tmp_path / "run.toml", out=tmp_path / "alone")
    files = [load_file(run / "model.safetensors") for run in (folder, alone.path)]
    for tensors in files:  # These are eigenvectors, which only define a matrix.
        tensors["unknown/axes"] = tensors["unknown/axes"].T @ tensors["unknown/axes"]
    torch.testing.assert_close(*files, rtol=0, atol=2e-4)
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["test_accuracy"] == ok.evaluate(folder, "digits")["accuracy"] > 0.5
    assert metrics["calibration_error"] == pytest.approx(alone.metrics["calibration_error"], abs=2e-3)


def test_two_nodes_train_and_only_the_first_writes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    nodes = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        place = ["--nnodes", "2", "--node-rank", rank, "--master-addr", "127.0.0.1", "--master-port", port]
        job = [
            "-m",
            "orthokit",
            "train",
            "digits",
            "--width",
            "0.125",
            "--epochs",
            "2",
            "--out",
            "run",
            "--no-report",
        ]
        nodes.append(subprocess.Popen([*TORCHRUN, *place, *job], cwd=tmp_path / rank, env=ENVIRONMENT))
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert not list((tmp_path / "1").iterdir())
    accuracy = json.loads((tmp_path / "0/run/metrics.json").read_text())["test_accuracy"]
    assert accuracy == ok.evaluate(tmp_path / "0/run", "digits")["accuracy"] > 0.9
