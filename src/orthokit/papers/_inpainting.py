"""Inpainting with a deep image prior, with and without the OCNN penalty."""

import functools
import itertools
from pathlib import Path

import torch
from torch import Tensor, nn

from orthokit import report
from orthokit._core.errors import InputError
from orthokit.data import PixelFormat, fingerprints, image_files, to_pixels
from orthokit.experiments import Result
from orthokit.papers._findings import Findings
from orthokit.papers._ocnn import CONVOLUTION
from orthokit.papers._study import Study
from orthokit.papers._unsupervised import adam, tuned_arms

_BLOCKS = 16  # On each side. A fifth of them are hidden for the test, and a tenth for validation.
_CHECKS = 20
_PAPERS_GAIN = 4.3


def inpainting(study: Study) -> Findings:
    """Fit a network to the known pixels of each photo, and measure PSNR on hidden blocks."""
    side, width, steps = study.pick((16, 4, _CHECKS), (64, 32, 400), (256, 128, 5000))
    study.depart(
        f"Our own hourglass of {width} channels, {steps:,} steps, and square holes in photos of {side} px."
    )
    study.depart("Every arm stops at its best step, as judged on a second set of hidden blocks.")
    if folder := study.places.get("photos"):
        if not (files := list(image_files(Path(folder)))[: study.pick(1, 2, 20)]):
            raise InputError(f"{folder} holds no images.")
    else:
        from sklearn.datasets import load_sample_images

        files = sorted(map(Path, load_sample_images().filenames))[: study.pick(1, 2, 2)]
    draws = torch.rand(_BLOCKS, _BLOCKS, generator=torch.Generator().manual_seed(0))
    draws = draws.kron(torch.ones(side // _BLOCKS, side // _BLOCKS)).to(study.world.device)
    findings, panels = Findings({"PSNR in the holes, dB": "psnr"}), {}
    for file, pixels in zip(files, to_pixels(files, PixelFormat(side, side, 3)), strict=True):
        photo = pixels.movedim(2, 0).to(study.world.device) / 255
        results = tuned_arms(
            study,
            fingerprints(pixels[None]).item(),
            functools.partial(_fit, photo, draws, width, steps),
            (1e-6, 1e-4),
        )
        findings.add(file.stem, results, {CONVOLUTION: f"+{_PAPERS_GAIN}"})
        findings.judge(file.stem, results, CONVOLUTION, _PAPERS_GAIN)
        checks = list(range(steps // _CHECKS, steps + 1, steps // _CHECKS))
        panels[f"{file.stem}: PSNR"] = {arm: (checks, runs[0]["curve"]) for arm, runs in results.items()}
    findings.figures["psnr"] = report.plot_lines(panels, "Step")
    return findings


def psnr(image: Tensor, truth: Tensor, where: Tensor) -> float:
    """Return the peak signal-to-noise ratio of images from 0 to 1, over some pixels."""
    return -10 * (image - truth)[:, where].square().mean().log10().item()


def _fit(photo: Tensor, draws: Tensor, width: int, steps: int, strength: float, decay: float) -> Result:
    hidden, held, known = draws < 0.2, (draws >= 0.2) & (draws < 0.3), draws >= 0.3
    model = _hourglass(width).to(photo.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    noise = torch.rand(1, *photo.shape[1:], 8, device=photo.device).movedim(3, 1) / 10
    optimizer, checks = adam(model, 0.01, strength, decay), []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        image = model(noise + torch.randn_like(noise) / 30)[0]
        ((image - photo).square() * known).mean().backward()
        optimizer.step()
        if step % (steps // _CHECKS) == 0:
            checks.append((psnr(image.detach(), photo, held), psnr(image.detach(), photo, hidden)))
    validation, test = max(checks)
    return {"validation": validation, "psnr": test, "curve": [test for _, test in checks]}


def _hourglass(width: int) -> nn.Module:
    def block(inputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.LeakyReLU(0.2)]

    down = [block(inputs, 2) + block(width) for inputs in (8, width, width)]
    up = [[nn.Upsample(scale_factor=2, mode="bilinear"), *block(width)] for _ in down]
    return nn.Sequential(*itertools.chain(*down, *up), nn.Conv2d(width, 3, 1), nn.Sigmoid())
