"""Whole-process time and test accuracy of ``orthokit train``. Other arguments are passed on to it."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from timing import hardware, header, process, row


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=5)
    arguments, passed_on = parser.parse_known_args()
    print(hardware())
    header("Seed", "Test accuracy", "Whole process, s")
    results = []
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as run:
            took, _, _ = process("-m", "orthokit", "train", *passed_on, "--seed", seed, "--out", run)
            accuracy = json.loads(Path(run, "metrics.json").read_text())["test_accuracy"]
        results.append((accuracy, took))
        row(seed, f"{accuracy:.2%}", took)
    accuracy, took = map(statistics.mean, zip(*results, strict=True))
    row("mean", f"{accuracy:.2%}", took)


if __name__ == "__main__":
    main()
