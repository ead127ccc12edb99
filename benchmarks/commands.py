"""Whole-process time and test accuracy of ``orthokit train``. Other arguments are passed on to it."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from timing import hardware, header, process, row


def train(source, arguments, seed):
    path = {"PYTHONPATH": str(source / "src")} if source else {}
    with tempfile.TemporaryDirectory() as run, mock.patch.dict(os.environ, path):
        before = sum(os.times()[2:4])
        took, _, _ = process("-m", "orthokit", "train", *arguments, "--seed", seed, "--out", run)
        accuracy = json.loads(Path(run, "metrics.json").read_text())["test_accuracy"]
    return 100 * accuracy, took, sum(os.times()[2:4]) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--against", type=Path, help="a checkout of another version, which takes turns")
    parser.add_argument("--busy", action="store_true", help="keep one core busy with another process")
    arguments, passed_on = parser.parse_known_args()
    print(hardware())
    sources = [None, arguments.against] if arguments.against else [None]
    header("Seed", *["Test accuracy", "Whole process, s", "CPU, s"] * len(sources))
    results = []
    with ExitStack() as stack:
        if arguments.busy:
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        for seed in range(arguments.seeds):
            results.append([figure for source in sources for figure in train(source, passed_on, seed)])
            row(seed, *(f"{figure:.2f}" for figure in results[-1]))
    row("mean", *(f"{statistics.mean(column):.2f}" for column in zip(*results, strict=True)))


if __name__ == "__main__":
    main()
