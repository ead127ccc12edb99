"""Saadeldin and Mac Namee, "Orthogonal Classification Layer with Kasami Sequences", ICTAI 2021."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orthokit import analysis, report
from orthokit._core.isolation import in_mode
from orthokit.data import Source, open_source
from orthokit.experiments import Candidate, Result, Settings
from orthokit.heads import to_linear
from orthokit.inference import Scorer
from orthokit.models import build
from orthokit.papers._findings import Findings, plot_histories, values
from orthokit.papers._study import Study
from orthokit.training import Plan, TrainResult, evaluate, train_model

_ACCURACIES = {
    "mnist": (99.55, 99.49, 99.65),
    "fashion-mnist": (93.96, 93.56, 94.03),
    "cifar10": (87.59, 87.96, 89.70),
    "svhn": (94.10, 95.18, 95.46),
}
_BETAS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
_BY_BETA = {
    "mnist": (99.51, 99.48, 99.57, 99.60, 99.60, 99.63, 99.58),
    "fashion-mnist": (94.53, 94.07, 94.33, 94.09, 94.45, 94.83, 94.70),
    "cifar10": (89.86, 88.44, 88.31, 88.42, 88.36, 89.92, 88.69),
    "svhn": (94.16, 94.05, 94.04, 94.03, 94.58, 94.75, 94.39),
}
_RECIPE: dict[str, Any] = {
    **{"model": "ocl", "head": "linear", "init": "default", "optimizer": "adam", "rate": 1e-3},
    **{"schedule": "constant", "weight_decay": 0, "label_smoothing": 0, "keep": "best"},
    **{"shift": 0, "flip": False, "cutout": 0},
}
_CONTROL: dict[str, list[Candidate]] = {"Label smoothing (control)": [{"label_smoothing": 0.1}]}
_MEMBERS = 4


def accuracy(study: Study) -> Findings:
    """Plain, Dropout and OCL on four sets."""
    columns = {"Test accuracy": "accuracy", "Margin": "margin", "Seconds": "seconds", "Memory, MB": "memory"}
    findings = Findings(columns)
    arms: dict[str, list[Candidate]] = {"Plain": [{}], "Dropout": [{}], "OCL": [{"head": "ocl"}], **_CONTROL}

    if study.scale == "medium":
        del arms["Dropout"]

    def run(plan: Plan, arm: str, options: Settings, seed: int) -> Result:
        key, model = [plan.source.name, arm], _with_dropout if arm == "Dropout" else None
        return study.run(plan.with_options(seed=seed, **options), key, model, _margin_and_memory)

    for source in study.sources(study.chosen(_ACCURACIES, study.pick(None, None, None, medium=["cifar10"]))):
        plan = _plan(study, source, 5000, 8)
        results = study.run_arms(arms, functools.partial(run, plan), study.seeds(paper=6))
        paper = dict(zip(("Plain", "Dropout", "OCL"), _ACCURACIES[source.name], strict=True))
        findings.add(source.name, results, paper)
        findings.judge(source.name, results, "OCL", paper["OCL"] - paper["Plain"])
        findings.figures[f"{source.name}-curves"] = plot_histories(results, "Validation")
    return findings


def beta(study: Study) -> Findings:
    """The sweep over the share of the distance term."""
    findings, panels = Findings({"Validation accuracy": "validation"}), {}
    sweep: dict[str, list[Candidate]] = {f"β = {beta:g}": [{"head": "ocl", "beta": beta}] for beta in _BETAS}
    for source in study.sources(_BY_BETA):
        plan = _plan(study, source, 4000, 5)
        results = study.run_options(plan, sweep | _CONTROL, source.name, study.seeds(2, 6))
        findings.add(source.name, results, dict(zip(sweep, _BY_BETA[source.name], strict=True)))
        means = [values(results[arm], "validation").mean() for arm in sweep]
        panels[f"{source.name}: validation accuracy"] = {"": (_BETAS, means)}
        findings.figures["beta"] = report.plot_lines(panels, "β")
    return findings


def latents(study: Study) -> Findings:
    """Whether each entry of a latent says that a feature belongs to a class, or does not."""
    study.depart("The signals are ours: four frequencies, random phases, and noise as strong as the signal.")
    study.depart("The paper shows pictures. We correlate each latent with its class's code or weights.")
    random, labels = np.random.default_rng(0), np.arange(4000) % 4
    phases = (3 + 2 * labels[:, None]) * np.linspace(0, 2 * math.pi, 64) + random.uniform(
        0, 2 * math.pi, (4000, 1)
    )
    signals = np.sin(phases) + random.normal(0, 0.5**0.5, phases.shape)
    plan = _plan(study, open_source((signals[:, None, :, None], labels)), None, 10)
    findings = Findings(
        {
            "Correlation": "correlation",
            "Signs that agree, %": "signs",
            "Variance between classes": "between",
            "Test accuracy": "accuracy",
        }
    )
    arms: dict[str, list[Candidate]] = {"Plain (control)": [{"head": "linear"}], "OCL": [{"head": "ocl"}]}
    results = study.run_options(plan, arms, "sinusoids", study.seeds(paper=6), _readability)
    findings.add("sinusoids", results, {})
    for name, (first, *_) in zip(("plain", "ocl"), results.values(), strict=True):
        means, weights = (torch.tensor(first[key])[:, :64] for key in ("means", "weights"))
        findings.figures[name] = report.plot_mean_latents(
            means, weights if name == "ocl" else None, plan.data.classes
        )
    return findings


def ensemble(study: Study) -> Findings:
    """Four networks of half the width, which together have the weights of one."""
    study.depart("The paper only proposes this. We use our own network and recipe, and a learned projection.")
    findings, source = (
        Findings({"Test accuracy": "accuracy", "Weights, thousands": "weights", "Seconds": "seconds"}),
        study.source("cifar10"),
    )
    width, epochs = study.pick(0.125, 0.5, 1.0), study.asked_epochs or study.pick(1, 3, 30)
    whole, half = (
        study.plan(source, study.pick(None, 10_000, None), width=w, epochs=epochs, flip=True, head="linear")
        for w in (width, width / 2)
    )
    distance = {"head": "code", "beta": 1.0, "label_smoothing": 0.0}
    arms = {
        "One network, code head": whole.with_options(**distance),
        "Code ensemble": half.with_options(members=_MEMBERS, **distance),
        "One network, linear head (control)": whole,
    }
    results = {
        arm: [
            study.run(
                plan.with_options(seed=seed), "cifar10", None, lambda outcome, _: _weights(outcome.model)
            )
            for seed in study.seeds(paper=6)
        ]
        for arm, plan in arms.items()
    }
    results["Ordinary ensemble (control)"] = [
        study.cache.get(
            ["ordinary", half.data.digest(), epochs, seed], functools.partial(_ordinary_ensemble, half, seed)
        )
        for seed in study.seeds(paper=6)
    ]
    findings.add("cifar10", results, {})
    findings.figures["differences"] = findings.plot_differences(results)
    return findings


def _plan(study: Study, source: Source, quick_images: int | None, quick_epochs: int) -> Plan:
    study.depart("The paper gives no widths. Ours are 64, 128 and 256, with a latent of 255.")
    study.depart("The set's own test split, not a new 80/20 one.", source.name in _ACCURACIES)
    study.depart("Batches of 50, not 200.", study.scale != "paper")
    study.depart(
        study.pick("A sixteenth", "A quarter", "", medium="Half") + " of those widths.",
        study.scale != "paper",
    )
    options = _RECIPE | {
        "batch_size": study.pick(50, 50, 200),
        "width": study.pick(0.0625, 0.25, 1.0, medium=0.5),
    }
    if study.scale == "medium":
        study.depart("To pass 85% in few epochs, CIFAR-10 is mirrored and the learning rate falls to zero.")
        options |= {"schedule": "linear", "flip": source.name == "cifar10"}
    return study.plan(
        source,
        study.pick(None, quick_images, None, medium=None),
        study.pick(None, 5000, None, medium=None),
        epochs=study.epochs(quick_epochs, 200, medium=7),
        **options,
    )


def _with_dropout(plan: Plan) -> nn.Module:
    *body, classifier = build(plan.config.spec.architecture).children()
    return nn.Sequential(*body, nn.Dropout(0.25), classifier)


def _margin_and_memory(outcome: TrainResult, plan: Plan) -> Result:
    """Memory is what a training step holds: saved activations, weights, gradients and Adam's two averages."""
    model, saved = outcome.model, {}
    margin = analysis.survey(model, plan.loader(plan.data.test), keep=1).margins.mean().item()

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    inputs = plan.config.spec.normaliser()(plan.data.train.pixels(slice(plan.config.batch_size)).cpu())
    with (
        in_mode(model, training=True),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
    ):
        model(inputs.to(plan.world.device))
    return {
        "margin": margin,
        "memory": (sum(saved.values()) + 3 * sum(p.nbytes for p in model.parameters())) / 1e6,
    }


def _readability(outcome: TrainResult, plan: Plan) -> Result:
    found = analysis.survey(outcome.model, plan.loader(plan.data.test))
    weights = list(to_linear(outcome.model).children())[-1].get_parameter("weight").detach().cpu()
    pair = torch.stack([found.latents, weights[found.labels[found.rows]]])
    centred = pair - pair.mean(2, keepdim=True)
    return {
        "correlation": torch.cosine_similarity(centred[0], centred[1]).mean().item(),
        "signs": 100 * (pair[0].sign() == pair[1].sign()).double().mean().item(),
        "between": found.separation().between_share,
        "means": found.mean_latents.tolist(),
        "weights": weights.sign().tolist(),
    }


def _weights(model: nn.Module) -> Result:
    return {"weights": sum(parameter.numel() for parameter in model.parameters()) / 1000}


class _Mean(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([member(inputs) for member in self]).mean(0)


def _ordinary_ensemble(plan: Plan, seed: int) -> Result:
    trained = [train_model(plan.with_options(seed=_MEMBERS * seed + number)) for number in range(_MEMBERS)]
    model = _Mean(member for member, _ in trained)
    accuracy = evaluate(Scorer(model, plan.config.spec), plan.data.test, plan.world).accuracy or 0
    return {
        "accuracy": 100 * accuracy,
        "seconds": sum(p.seconds for _, p in trained),
    } | _weights(model)
