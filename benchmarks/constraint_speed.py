"""What it costs, each training step, to keep a 3×3 convolution orthogonal: the constraint against AOC.

Needs ``pip install --no-deps orthogonium``. AOC builds its kernel from other parameters in every forward
pass and differentiates that; the constraint shortens each update and corrects a plain kernel. Neither figure
includes the convolution or the optimiser. AOC gets the quickest of its orthogonalisers, in float32 and again
under bfloat16 autocast. On a CPU, times are CPU time on one thread. Each is the median of five turns.
"""

import argparse
import statistics
import time

import torch
from orthogonium import reparametrizers
from orthogonium.layers.conv.AOC import AdaptiveOrthoConv2d
from timing import hardware, header, row, seconds
from torch import nn

import orthokit as ok

SETTINGS = {
    "Cholesky": reparametrizers.CHOLESKY_ORTHO_PARAMS,
    "QR": reparametrizers.QR_ORTHO_PARAMS,
    "Björck": reparametrizers.DEFAULT_ORTHO_PARAMS,
}


def aoc(channels, device, settings, use_bfloat16):
    layer = AdaptiveOrthoConv2d(channels, channels, 3, ortho_params=settings).to(device)
    gradient = torch.randn(channels, channels, 3, 3, device=device)

    def job():
        layer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, use_bfloat16):
            weight = layer.weight
        weight.backward(gradient.to(weight.dtype))

    return job


def quickest_aoc(channels, device, use_bfloat16):
    jobs, times = {}, {}
    for name, settings in SETTINGS.items():
        jobs[name] = aoc(channels, device, settings, use_bfloat16)
        try:
            times[name] = min(milliseconds(jobs[name], 1, device) for _ in range(2))
        except (RuntimeError, NotImplementedError):
            if not use_bfloat16:  # Some factorisations have no such type.
                raise
    name = min(times, key=times.get)
    return name, jobs[name]


def sgd_step(channels, device, precision):
    """Return an update of spectral norm 0.06 or so, as Adam's at 1e-3, with the constraint or without."""
    layer = ok.init.orthogonal_(nn.Conv2d(channels, channels, 3)).to(device)
    optimizer = torch.optim.SGD([layer.weight], lr=0.01 / channels**0.5)
    layer.weight.grad = torch.randn_like(layer.weight)
    if precision:
        ok.OrthogonalConstraint(layer, precision=precision).attach(optimizer)
    return optimizer.step


def milliseconds(job, repeats, device):
    if device.type != "cpu":
        return 1000 * seconds(job, 10)
    start = time.process_time()
    for _ in range(repeats):
        job()
    return 1000 * (time.process_time() - start) / repeats


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--channels", type=int, nargs="+", default=[64, 128, 256, 512])
    arguments = parser.parse_args()
    device = arguments.device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware(device))
    titles = ("Default, ms", "float32", "AOC, float32", "AOC, autocast")
    header("Channels", *titles, "AOC float32 / default", "AOC float32 / float32", "AOC autocast / default")
    for channels in arguments.channels:
        names, peers = zip(*(quickest_aoc(channels, device, low) for low in (False, True)), strict=True)
        jobs = [*(sgd_step(channels, device, precision) for precision in (None, "auto", "float32")), *peers]
        repeats = max(1, 2**16 // channels**2)
        turns = [[milliseconds(job, repeats, device) for job in jobs] for _ in range(6)][1:]
        bare, default, exact, peer, low = (statistics.median(column) for column in zip(*turns, strict=True))
        default, exact = default - bare, exact - bare
        cells = (f"{value:.4g} ({name})" for value, name in zip((peer, low), names, strict=True))
        row(channels, default, exact, *cells, peer / default, peer / exact, low / default)


if __name__ == "__main__":
    main()
