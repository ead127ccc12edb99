"""What it costs, each training step, to keep a 3×3 convolution orthogonal: the constraint against AOC.

Needs ``pip install --no-deps orthogonium``. AOC builds its kernel from other parameters in every forward
pass and differentiates that; the constraint corrects a plain kernel after every update. Neither figure
includes the convolution or the optimiser. Times are CPU time on one thread, the median of five turns.
"""

import statistics
import time

import torch
from orthogonium import reparametrizers
from orthogonium.layers.conv.AOC import AdaptiveOrthoConv2d
from timing import hardware, header, row
from torch import nn

from orthokit.constraints import OrthogonalConstraint
from orthokit.init import orthogonal_

SETTINGS = {
    "Cholesky": reparametrizers.CHOLESKY_ORTHO_PARAMS,
    "QR": reparametrizers.QR_ORTHO_PARAMS,
    "Björck": reparametrizers.DEFAULT_ORTHO_PARAMS,
}


def aoc(channels, settings):
    layer = AdaptiveOrthoConv2d(channels, channels, 3, ortho_params=settings)
    gradient = torch.randn(channels, channels, 3, 3)
    return lambda: layer.weight.backward(gradient)


def constraint(channels, attached):
    layer = orthogonal_(nn.Conv2d(channels, channels, 3))
    held = OrthogonalConstraint(layer)
    if not attached:
        return held.step
    # Adding the update is counted against us. It keeps the guard from working on zeros.
    optimizer = torch.optim.SGD([layer.weight], lr=0.01 / channels**0.5)
    layer.weight.grad = torch.randn_like(layer.weight)
    held.attach(optimizer)
    return optimizer.step


def milliseconds(job, repeats):
    start = time.process_time()
    for _ in range(repeats):
        job()
    return 1000 * (time.process_time() - start) / repeats


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware())
    header("Channels", "`step()`, ms", "Attached, ms", *(f"AOC, {name}" for name in SETTINGS), "Ratio")
    for channels in (64, 128, 256, 512):
        jobs = [constraint(channels, False), constraint(channels, True)]
        jobs += [aoc(channels, settings) for settings in SETTINGS.values()]
        repeats = max(1, 2**16 // channels**2)
        turns = [[milliseconds(job, repeats) for job in jobs] for _ in range(6)][1:]
        times = [statistics.median(column) for column in zip(*turns, strict=True)]
        row(channels, *times, min(times[2:]) / times[1])


if __name__ == "__main__":
    main()
