"""A small GAN, with and without the OCNN penalty."""

import functools
import itertools

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from orthokit import analysis, report
from orthokit._core.isolation import in_mode
from orthokit.data import Split
from orthokit.experiments import Result
from orthokit.papers._findings import Findings
from orthokit.papers._ocnn import CONVOLUTION
from orthokit.papers._study import Study
from orthokit.papers._unsupervised import adam, tuned_arms
from orthokit.training import Plan, train_model

_NOISE, _BATCH, _CHECKS = 64, 64, 5


def gan(study: Study) -> Findings:
    """Measure the Fréchet distance from generated to real images as training goes on."""
    side, width, steps = study.pick((8, 4, _CHECKS), (16, 32, 1000), (32, 64, 50_000))
    study.depart(
        f"A DCGAN of {width} channels at {side} px, for {steps:,} steps, with both networks penalised."
    )
    study.depart(
        "The features are those of a swift classifier trained on the same images, so this is not FID."
    )
    options = {
        "size": side,
        "width": study.pick(0.125, 0.5, 1),
        "epochs": study.pick(1, 2, 8),
        "head": "linear",
    }
    plan = study.plan(
        study.source("cifar10"), study.pick(None, 20_000, None), study.pick(None, 2000, None), **options
    )
    feature_extractor = functools.cache(lambda: train_model(plan)[0])
    results = tuned_arms(
        study,
        plan.data.digest(),
        lambda *setting: _fit(plan, feature_extractor(), width, steps, *setting),
        (1e-3, 1e-1),
        2,
    )
    findings = Findings({"Fréchet distance": "distance", "Mean over training": "mean"})
    findings.add("cifar10", results, {CONVOLUTION: "FID lower by 1.3"})
    checks = list(range(steps // _CHECKS, steps + 1, steps // _CHECKS))
    lines = {arm: (checks, runs[0]["curve"]) for arm, runs in results.items()}
    findings.figures["distance"] = report.plot_lines(
        {"Fréchet distance, on classifier features": lines}, "Step"
    )
    return findings


def _fit(
    plan: Plan, feature_extractor: nn.Module, width: int, steps: int, strength: float, decay: float
) -> Result:
    data, device, normaliser = (
        plan.data,
        plan.world.device,
        plan.config.spec.normaliser().to(plan.world.device),
    )
    networks = _networks(plan.config.spec.pixels.channels, plan.config.spec.pixels.height, width)
    generator, discriminator = (network.to(device, memory_format=torch.channels_last) for network in networks)  # type: ignore[call-overload]
    generator_optimizer, discriminator_optimizer = (
        adam(network, 5e-4, strength, decay, momentum=0.5) for network in (generator, discriminator)
    )

    def sample(count: int) -> Tensor:
        return generator(torch.randn(count, _NOISE, device=device))

    def features(pixels: Tensor) -> Tensor:
        pair = normaliser(pixels.to(device)), torch.zeros(len(pixels), dtype=torch.long)
        return analysis.survey(feature_extractor, pair, keep=len(pixels)).latents

    def distance(real: Split) -> float:
        with torch.no_grad(), in_mode(generator, training=False):
            return analysis.frechet_distance(
                features(127.5 * (sample(len(real)).movedim(1, 3) + 1)), known[id(real)]
            )

    known, curve = {id(split): features(split.pixels()) for split in (data.val, data.test)}, []
    for step in range(1, steps + 1):
        real = (
            data.train.pixels(torch.randint(len(data.train), (_BATCH,))).to(device).movedim(3, 1) / 127.5 - 1
        )
        with torch.autocast(
            device.type, torch.bfloat16, plan.config.precision == "bfloat16", cache_enabled=False
        ):
            fake = sample(_BATCH)
            _descend(
                discriminator_optimizer,
                softplus(-discriminator(real)).mean() + softplus(discriminator(fake.detach())).mean(),
            )
            _descend(generator_optimizer, softplus(-discriminator(fake)).mean())
        if step % (steps // _CHECKS) == 0:
            curve.append(distance(data.test))
    return {
        "validation": -distance(data.val),
        "distance": curve[-1],
        "mean": sum(curve) / len(curve),
        "curve": curve,
    }


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def _networks(channels: int, side: int, width: int) -> tuple[nn.Module, nn.Module]:
    widths = [width * 2**level for level in range((side // 2).bit_length() - 1)]
    generator: list[nn.Module] = [nn.Linear(_NOISE, 4 * widths[-1]), nn.Unflatten(1, (-1, 2, 2)), nn.ReLU()]
    discriminator: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for wide, narrow in itertools.pairwise(widths[::-1]):
        generator += [
            nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False),
            nn.BatchNorm2d(narrow),
            nn.ReLU(),
        ]
    for narrow, wide in itertools.pairwise(widths):
        discriminator += [
            nn.Conv2d(narrow, wide, 4, 2, 1, bias=False),
            nn.BatchNorm2d(wide),
            nn.LeakyReLU(0.2),
        ]
    return (
        nn.Sequential(*generator, nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh()),
        nn.Sequential(*discriminator, nn.Flatten(), nn.Linear(4 * widths[-1], 1)),
    )
