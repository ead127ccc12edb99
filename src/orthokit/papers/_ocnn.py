"""Wang, Chen, Chakraborty and Yu, "Orthogonal Convolutional Neural Networks", CVPR 2020: the classifiers."""

import dataclasses
from typing import Any

from torch import nn

from orthokit import report
from orthokit.constraints import orthogonalize_
from orthokit.data import Source, natural_format
from orthokit.experiments import Candidate
from orthokit.models import build
from orthokit.papers._findings import Arms, Findings, values
from orthokit.papers._study import Measure, Study
from orthokit.training import Plan

PLAIN, KERNEL, CONVOLUTION, CONTROL = (
    "Plain",
    "Kernel orthogonality",
    "Convolution orthogonality",
    "Tuned decay (control)",
)
CONSTRAINED = "Orthogonal constraint"

_ACCURACIES = {
    "10%": (31.2, 33.7, 34.5),
    "20%": (47.9, 50.5, 51.0),
    "40%": (60.9, 63.0, 63.5),
    "60%": (66.6, 68.8, 69.2),
    "80%": (69.1, 70.9, 71.5),
    "100%": (75.3, 76.5, 78.1),
}
# The first 3×3 convolution of each block, and the shortcuts, as in the authors' code.
_LAYERS = {"cifar-resnet18": "*.branch.0,*.shortcut.0", "resnet34": "layer*.conv1,layer*.downsample.0"}
_SCHEDULES = {
    "steps": "divided by 5 after 30, 60 and 80% of the run",
    "linear": "reached after 15% of the run and then falling to zero",
}
_DECAY_MULTIPLES = (1, 3, 10, 30)


def accuracy(study: Study) -> Findings:
    """The three arms at six shares of CIFAR-100's labels, or on all of any other ``images``."""
    own = "images" in study.places
    source = study.source("images" if own else "cifar100")
    plan = resnet_plan(study, source, 10_000, 6)
    if (
        study.scale == "medium"
    ):  # It is scored after every epoch, and would be as large as the training split.
        plan = plan.with_data(val=plan.data.val.share(0.4))
    findings, lines = Findings({"Test accuracy": "accuracy", "Seconds": "seconds"}), {}  # type: ignore[var-annotated]
    usual = ["100%"] if own else study.pick(["100%"], None, None, medium=["10%"])
    for share in study.chosen(_ACCURACIES, usual):
        percent = int(share[:-1])
        part = plan.with_data(train=plan.data.train.share(percent / 100))
        results = run_arms(study, part, source.name, quick_seeds=2)
        paper = (
            {CONVOLUTION: "+1 on ImageNet"} if own else dict(zip(results, _ACCURACIES[share], strict=False))
        )
        findings.add(f"{share} of {source.name}", results, paper)
        if not own:
            findings.judge(share, results, CONVOLUTION, _ACCURACIES[share][2] - _ACCURACIES[share][0])
        for arm, runs in results.items():
            x, y = lines.setdefault(arm, ([], []))
            x.append(percent)
            y.append(values(runs, "accuracy").mean())
    findings.figures["accuracy"] = report.plot_lines({"Test accuracy": lines}, "Share of the labels, %")
    return findings


def resnet_plan(
    study: Study, source: Source, quick_images: int | None, quick_epochs: int, **changes: Any
) -> Plan:
    """Plan a ResNet-18 for small images. At paper scale, photos get the ImageNet recipe on a ResNet-34."""
    natural = natural_format(source.parts["train"].images)
    side = min(natural.height, natural.width)
    options: dict[str, Any] = {"model": "cifar-resnet18", "batch_size": 128, "weight_decay": 5e-4}
    if study.scale != "paper":
        side = min(side, study.pick(16, 16, side, medium=32))
        options |= {"width": study.pick(0.0625, 0.25, 1), "size": side, "batch_size": 64}
        study.depart(
            f"A ResNet-18 of {options['width']:g} times the width, at {side} px, with batches of 64."
        )
    elif side >= 128 and "size" not in changes:
        options = {
            "model": "resnet34",
            "pretrained": False,
            "size": (side := 224),
            "batch_size": 256,
            "weight_decay": 1e-4,
        }
        study.depart("Photos are stretched to 224 px, shifted and mirrored, with no random crops.")
    schedule = study.pick("steps", "steps", "steps", medium="linear")
    study.depart(f"The recipe is a common one: SGD at 0.1, {_SCHEDULES[schedule]}.")
    study.depart(
        "The penalty has the authors' strength (0.1, unsquared) and layers, but the paper's formula, "
        "from which their code departs."
    )
    options |= {
        "optimizer": "sgd",
        "rate": 0.1,
        "schedule": schedule,
        "head": "linear",
        "init": "default",
        "keep": "last",
    }
    options |= {
        "label_smoothing": 0,
        "shift": min(4, side // 8) if side < 128 else 16,
        "flip": True,
        "cutout": 0,
    }
    epochs = study.epochs(quick_epochs, 90 if options["model"] == "resnet34" else 200, medium=30)
    return study.plan(
        source, study.pick(None, quick_images, None, medium=None), epochs=epochs, **options | changes
    )


def run_arms(
    study: Study, plan: Plan, key: Any, measure: Measure | None = None, quick_seeds: int = 3
) -> Arms:
    """Run the paper's three arms, and the plain one with its weight decay tuned on validation."""
    penalty = {"strength": 0.1, "squared": False, "layers": _LAYERS[plan.config.spec.architecture.name]}
    arms: dict[str, list[Candidate]] = {
        PLAIN: [{}],
        KERNEL: [{"penalty": "kernel"} | penalty],
        CONVOLUTION: [{"penalty": "conv"} | penalty],
        CONTROL: [{"weight_decay": multiple * plan.config.weight_decay} for multiple in _DECAY_MULTIPLES],
    }
    return study.run_options(plan, arms, key, study.seeds(quick_seeds, medium=3), measure)


def run_constrained(study: Study, plan: Plan, key: Any, measure: Measure) -> Arms:
    """Run an arm that the paper lacks: the penalised layers are held orthogonal, with no penalty."""
    study.depart("The constrained arm is not in the paper.")
    layers = tuple(_LAYERS[plan.config.spec.architecture.name].split(","))
    plan = dataclasses.replace(plan, constrained=layers)

    def model(plan: Plan) -> nn.Module:
        return orthogonalize_(build(plan.config.spec.architecture, pretrained=False), layers=layers)

    plans = [plan.with_options(seed=seed) for seed in study.seeds()]
    return {CONSTRAINED: [study.run(one, [key, CONSTRAINED], model, measure) for one in plans]}
