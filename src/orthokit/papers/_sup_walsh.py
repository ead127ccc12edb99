"""Kilic and others, "Enhancing Deep Neural Network Classification Performance through Novel Weight
Initialization: t-SNE Supported Walsh Matrix Approach"."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import nn

from orthokit import analysis, init
from orthokit._core.errors import InputError
from orthokit.data import Part, PixelFormat, Source, natural_format, to_pixels
from orthokit.experiments import Candidate, Result, Settings
from orthokit.papers._findings import Findings, plot_histories
from orthokit.papers._study import Study, subsample
from orthokit.papers._sup_walsh_models import MODELS, mit_has_weights, papers_model
from orthokit.training import Plan, TrainResult, train_model

# For each model in the order of MODELS: without and with Sup-Walsh after one epoch, then after ten.
_ACCURACIES = {
    "mnist": (
        *((55.55, 68.01, 88.93, 91.65), (54.17, 83.85, 96.80, 98.53), (13.13, 27.14, 51.83, 85.32)),
        *((14.61, 78.99, 89.06, 96.64), (44.79, 89.34, 97.95, 98.84), (16.07, 42.41, 51.10, 93.74)),
        (25.53, 56.89, 94.21, 95.67),
    ),
    "fashion-mnist": (
        *((56.68, 62.83, 78.44, 81.43), (55.38, 71.33, 84.82, 88.90), (13.22, 26.23, 45.82, 72.64)),
        *((17.61, 70.91, 69.77, 85.24), (44.76, 76.37, 87.67, 92.87), (27.16, 48.93, 77.40, 79.04)),
        (41.96, 54.99, 81.88, 82.75),
    ),
    "cifar10": (
        *((13.05, 10.72, 23.44, 21.72), (13.11, 22.95, 39.60, 50.13), (10.62, 11.47, 15.85, 21.81)),
        *((9.88, 10.70, 9.96, 14.63), (16.35, 31.72, 48.56, 59.54), (10.84, 9.97, 10.00, 11.86)),
        (12.61, 14.12, 36.59, 37.28),
    ),
}
_RATE, _TUNED_RATES = 3e-5, (3e-5, 1e-3, 3e-2)
# At medium scale, the models that a CPU cannot take through a whole epoch get this many images.
_MEDIUM_IMAGES = {"vgg19": 2000, "resnet50": 4000, "alexnet": 8000, "googlenet": 8000, "mit": 8000}
_CUT_STEPS = 250
_TUNED = "Default at a tuned rate, {rate:g} (control)"
_RECIPE: dict[str, Any] = {
    **{
        "head": "linear",
        "init": "default",
        "optimizer": "sgd",
        "rate": _RATE,
        "momentum": 0,
        "batch_size": 32,
    },
    **{"schedule": "constant", "weight_decay": 0, "label_smoothing": 0, "keep": "last"},
    **{"size": 64, "shift": 0, "flip": False, "cutout": 0},
}

Start = Callable[[nn.Module, Plan], Any]


def accuracy(study: Study) -> Findings:
    """Each model with and without Sup-Walsh, beside three controls."""
    findings = Findings(
        {"Test accuracy, last epoch": "last", "Epoch 1": "first", "Last training loss": "loss"}
    )
    medium = study.scale == "medium"
    models = study.chosen(MODELS, study.pick(["mlp"], ["mlp", "squeezenet", "mit"], None, medium=None))
    pretrained = False
    if "mit" in models:
        try:
            pretrained = mit_has_weights()
            study.depart("MiT is untrained, as its weights could not be downloaded.", not pretrained)
        except InputError as error:
            study.not_measured.append(str(error))
            models.remove("mit")

    def run(
        plan: Plan, name: str, starts: dict[str, Start], arm: str, options: Settings, seed: int
    ) -> Result:
        start = arm if arm in starts else "Default"
        key = [plan.source.name, name, pretrained, start]
        return _run(study, plan.with_options(seed=seed, **options), key, starts[start])

    for source in study.sources(study.chosen(_ACCURACIES, None if study.scale == "paper" else ["mnist"])):
        whole = _plan(study, source)
        for name in models:
            is_cut = medium and name in _MEDIUM_IMAGES
            plan = _shortened(study, whole, name) if is_cut else whole
            starts = _starts(study, _CUT_STEPS if is_cut else _steps(study))
            compared = ["Default", "Sup-Walsh"] if medium and name != "mlp" else starts
            arms: dict[str, list[Candidate]] = {arm: [{}] for arm in compared}
            arms[_TUNED] = [{"rate": rate} for rate in _TUNED_RATES]
            seeds = study.seeds(2, 1, medium=2 if is_cut else 3)
            results = study.run_arms(arms, functools.partial(run, plan, name, starts), seeds)
            figures = _ACCURACIES[source.name][MODELS.index(name)]
            default, sup_walsh = figures[:2] if plan.config.epochs == 1 else figures[2:]
            setting = f"{name}, {source.name}"
            findings.add(setting, results, {"Default": default, "Sup-Walsh": sup_walsh})
            findings.judge(setting, results, "Sup-Walsh", sup_walsh - default)
            findings.figures[f"{source.name}-{name}"] = plot_histories(results, "Test")
    return findings


def embedding(study: Study) -> Findings:
    """Each projection on the MLP, with the class centroids of its last hidden layer before training."""
    plan = _plan(study, study.source("mnist"))
    columns = {"Test accuracy, epoch 1": "first", "Last epoch": "last"}
    findings = Findings(
        columns
        | {
            "Centroid distance": "distance",
            "Centroid cosine": "cosine",
            "Variance between classes": "between",
        }
    )
    projections = study.chosen(get_args(init.Projection), study.pick(["pca", "noise"], None, None))
    if "umap" in projections and not importlib.util.find_spec("umap"):
        study.not_measured.append("UMAP needs an extra: pip install 'orthokit[umap]'.")
        projections.remove("umap")

    def run(projection: str | None, seed: int) -> Result:
        figures: Result = {}

        def start(model: nn.Module, plan: Plan) -> None:
            if projection:
                _sup_walsh(study, _steps(study), projection, model, plan)
            found = analysis.survey(model, plan.loader(plan.data.test)).separation()
            figures.update(
                distance=found.centroid_distance, cosine=found.centroid_cosine, between=found.between_share
            )

        return _run(study, plan.with_options(seed=seed), ["mnist", "mlp", False, projection], start, figures)

    results = {
        name or "Before: no Sup-Walsh": [run(name, seed) for seed in study.seeds()]
        for name in (None, *projections)
    }
    findings.add("mlp, mnist", results, {"tsne": "68.01", "Before: no Sup-Walsh": "55.55"})
    findings.figures["differences"] = findings.plot_differences(results)
    return findings


def _steps(study: Study) -> int:
    return study.pick(3, 300, 600, medium=500)


def _plan(study: Study, source: Source) -> Plan:
    """Grey images, left at 0 to 255, or for CIFAR-10 at 0 to 1, as in the paper's code."""
    study.depart(f"{_steps(study)} Sup-Walsh steps, where the paper takes 500 to 3,000.")
    natural = natural_format(source.parts["train"].images)
    grey = PixelFormat(min(64, natural.height), min(64, natural.width), 1, source.white or natural.white)
    parts = {
        name: Part(to_pixels(part.images, grey).byte().numpy(), part.labels)
        for name, part in source.parts.items()
    }
    source = dataclasses.replace(source, parts=parts, white=None)
    sizes = (1000, 500) if study.scale == "quick" else (None, None)
    plan = study.plan(source, *sizes, epochs=study.epochs(10, 10, medium=1), **_RECIPE)
    std = 1 if source.name == "cifar10" else 1 / 255
    return dataclasses.replace(plan, backbone=plan.backbone._replace(normalisation=([0.0], [std])))


def _shortened(study: Study, plan: Plan, name: str) -> Plan:
    images = _MEDIUM_IMAGES[name]
    study.depart(f"{name} has an epoch of about {images:,} images, after {_CUT_STEPS} Sup-Walsh steps.")
    study.depart("The models with a short epoch have 500 test images.")
    return subsample(plan, images, 500)


def _run(study: Study, plan: Plan, key: list[Any], start: Start, figures: Result | None = None) -> Result:
    def model(plan: Plan) -> nn.Module:
        made = papers_model(key[1], len(plan.data.classes), pretrained=key[2]).to(plan.world.device)
        start(made, plan)
        return made

    def measure(outcome: TrainResult, _: Plan) -> Result:
        first, last = (100 * (outcome.history[i]["validation_accuracy"] or 0) for i in (0, -1))
        validation = 100 * outcome.metrics["test_accuracy"]
        return {
            "first": first,
            "last": last,
            "loss": outcome.history[-1]["loss"],
            "validation": validation,
        } | (figures or {})

    # The paper reports each epoch's test accuracy, so the loop watches that split.
    # That chooses nothing, as the last epoch is always kept.
    swapped = plan.with_data(val=plan.data.test, test=plan.data.val)
    return study.run(swapped, [*key, "the authors' layers"], model, measure)


def _starts(study: Study, steps: int) -> dict[str, Start]:
    return {
        "Default": lambda *_: None,
        "Sup-Walsh": functools.partial(_sup_walsh, study, steps, "tsne"),
        "The same steps on real images (control)": functools.partial(_real_steps, steps),
        "from_data_ (control)": lambda model, plan: init.from_data_(
            model, plan.training_pair(), seed=plan.config.seed
        ),
    }


def _sup_walsh(study: Study, steps: int, projection: Any, model: nn.Module, plan: Plan) -> None:
    init.sup_walsh_(
        model,
        plan.training_pair(),
        steps=steps,
        projection=projection,
        seed=plan.config.seed,
        progress=study.progress,
    )


def _real_steps(steps: int, model: nn.Module, plan: Plan) -> None:
    """As many Adam steps as Sup-Walsh takes, each on as many real images."""
    size, train = len(plan.data.classes), plan.data.train
    rows = torch.randint(len(train), (size * steps,)).numpy()
    sample = plan.with_data(train=train.take(rows), val=plan.data.val.take(slice(0)))
    train_model(
        sample.with_options(optimizer="adam", momentum=0.9, rate=_RATE, batch_size=size, epochs=1), model
    )
