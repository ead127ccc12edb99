"""Tabulate photo_arm.py's results. Each folder is one tool's, and the others are compared with the first."""

import argparse
import json
from pathlib import Path

import numpy as np
from photos import SHOTS, TEST_PHOTOS
from timing import header, row


def results(folder, shots):
    files = {name: folder / f"{name}-{shots}.json" for name in TEST_PHOTOS}
    return {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}


def errors(result):
    return 100.0 * (np.array(list(result["correct"])) == "0")


def described(result, first):
    """The error rate and the time, with a 95% interval for the paired difference from the first tool."""
    if result is None:
        return "not run", "", ""
    excess = errors(result) - errors(first)
    interval = f" ({excess.mean():+.1f} ± {1.96 * excess.std(ddof=1) / len(excess) ** 0.5:.1f})"
    rate = f"{errors(result).mean():.1f}{'' if result is first else interval}"
    return rate, f"{result['seconds']:.0f}", f"{result['predict_ms']:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    folders = parser.parse_args().folders
    header("", *(f"{folder.name}: {unit}" for folder in folders for unit in ("errors, %", "s", "ms a photo")))
    for shots in SHOTS:
        tools = [results(folder, shots) for folder in folders]
        for name, first in tools[0].items():
            row(f"{name}-{shots}", *(cell for tool in tools for cell in described(tool.get(name), first)))
        means = [np.mean([errors(one).mean() for one in tool.values()] or np.nan) for tool in tools]
        complete = [tool.keys() == tools[0].keys() for tool in tools]
        cells = [
            (f"{mean:.1f}" if whole else "", "", "") for mean, whole in zip(means, complete, strict=True)
        ]
        row(f"Mean at {shots}", *(cell for three in cells for cell in three))
