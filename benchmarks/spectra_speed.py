"""Spectra and norms beside orthogonium, which must be installed: ``pip install --no-deps orthogonium``."""

import importlib.util
import runpy
import sys
from pathlib import Path

import torch
from timing import hardware, header, medians, process, row
from torch import nn

import orthokit as ok

LAYERS = ((64, 32), (256, 14), (48, 56))


def peer():
    """Load its two functions alone, as the package imports much that they do not need."""
    folder = Path(importlib.util.find_spec("orthogonium").origin).parent / "layers/conv"
    sys.path.insert(0, str(folder))
    full = runpy.run_path(str(folder / "AOC/fast_block_ortho_conv.py"))["conv_singular_values_numpy"]
    return full, importlib.import_module("singular_values.get_sv").get_conv_sv


def spectra(theirs, layer, side):
    kernel = layer.weight.numpy()[None]
    jobs = {"theirs": lambda: theirs(kernel, (side, side)), "ours": lambda: ok.singular_values(layer, side)}
    assert abs(jobs["theirs"]()[1] / jobs["ours"]()[0].item() - 1) < 1e-4, "The two do not agree."
    times = medians(jobs, rounds=3, warm_up=1)
    row(layer.in_channels, side, *times.values(), times["theirs"] / times["ours"])


def norms(theirs, layer, side, iterations):
    jobs = {
        "theirs": lambda: theirs(layer, iterations, return_stab_rank=False),
        "ours": lambda: ok.operator_norm(layer, side),
    }
    exact = ok.operator_norm(layer, side, tolerance=1e-7)
    errors = [f"{job().item() / exact.item() - 1:+.1e}" for job in jobs.values()]
    times = medians(jobs, rounds=3, warm_up=1)
    row(layer.in_channels, side, iterations, *times.values(), times["theirs"] / times["ours"], *errors)


def main():
    torch.manual_seed(0)
    full, largest = peer()
    layers = [(nn.Conv2d(width, width, 3, padding=1).requires_grad_(False), side) for width, side in LAYERS]
    print(hardware())
    header("Channels", "Side", "orthogonium, ms", "singular_values, ms", "Ratio")
    for case in layers:
        spectra(full, *case)
    header(
        "Channels",
        "Side",
        "n_iter",
        "get_conv_sv, ms",
        "operator_norm, ms",
        "Ratio",
        "Its error",
        "Our error",
    )
    for case, iterations in ((layers[0], 3), (layers[0], 4), (layers[1], 3), (layers[2], 4)):
        norms(largest, *case, iterations)
    header("Command", "Seconds", "Peak, MB")
    row("orthokit inspect resnet18", *process("-m", "orthokit", "inspect", "resnet18")[:2])


if __name__ == "__main__":
    main()
