"""The OCNN paper's experiments on what a trained classifier is like, beyond its accuracy."""

import dataclasses
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from orthokit import analysis, report
from orthokit._core.errors import InputError
from orthokit._core.isolation import observing, run_until
from orthokit.data import Part, PixelFormat, Source, image_files, to_pixels
from orthokit.experiments import Result
from orthokit.inference import Scorer
from orthokit.papers._findings import Arms, Findings
from orthokit.papers._ocnn import CONVOLUTION, PLAIN, resnet_plan, run_arms, run_constrained
from orthokit.papers._study import Measure, Study
from orthokit.training import Plan, TrainResult

_GRID, _PASTED = 3, 2
_RETRIEVAL_GAIN = 3


def spectrum(study: Study) -> Findings:
    """Spectra, the spread of gain over images, redundancy and the time added, on the penalised 3×3 layers."""
    study.depart("CIFAR-10.")
    results = _run_with_constraint(study, _layer_figures)
    findings = Findings(
        {"Stable rank": "rank", "Spread of gain, %": "gain", "Filter similarity": "similarity"}
        | {"Redundancy": "redundancy", "Seconds": "seconds", "Test accuracy": "accuracy"}
    )
    findings.add("cifar10", results, {CONVOLUTION: "flatter; 9% more time"})
    spectra = {
        arm: (list(range(0, 101, 5)), runs[0]["spectrum"])
        for arm, runs in results.items()
        if "spectrum" in runs[0]
    }
    findings.figures["spectrum"] = report.plot_lines(
        {"A middle layer's spectrum, over its largest value": spectra}, "Rank, %"
    )
    return findings


def attack(study: Study) -> Findings:
    """SimBA on the test images that each model gets right."""
    count, most = study.pick(4, 100, 1000), study.pick(20, 1500, 6000)
    study.depart(
        f"Our own CIFAR-10 models, not ImageNet ones: {count} images, steps of 0.2 in single pixels, "
        f"and at most {most:,} queries."
    )

    def measure(outcome: TrainResult, plan: Plan) -> Result:
        rows = outcome.test.correct.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]
        pixels, labels = plan.data.test.pixels(rows).float(), plan.data.test.labels[rows]
        found = analysis.simba(
            Scorer(outcome.model, plan.config.spec), pixels, labels, step=51, queries=most, bounds=(0, 255)
        )
        figures = {"queries": found.queries, "time": 1000 * found.seconds, "fooled": 100 * found.fooled}
        return {name: value.double().mean().item() for name, value in figures.items()}

    results = _run_with_constraint(study, measure)
    findings = Findings(
        {"Queries": "queries", "Time, ms": "time", "Fooled, %": "fooled", "Test accuracy": "accuracy"}
    )
    findings.add("cifar10", results, {PLAIN: "27,000; 19.3 s", CONVOLUTION: "46,000; 136.7 s"})
    findings.figures["differences"] = findings.plot_differences(results)
    return findings


def retrieval(study: Study) -> Findings:
    """Train on some classes, and search among as many others."""
    source = study.source("images" if "images" in study.places else "omniglot")
    study.depart(f"Classes of {source.name} that training did not see, not ImageNet features on birds.")
    half = min(len(source.classes) // 2, study.pick(5, 200, len(source.classes)))
    known, unseen = (_of_classes(source, start, half) for start in (0, len(source.classes) - half))
    size = {"size": 32} if study.scale == "paper" and source.name == "omniglot" else {}
    plan = resnet_plan(study, known, None, 12, flip=False, **size)
    pixels = torch.cat([to_pixels(part.images, plan.config.spec.pixels) for part in unseen.parts.values()])
    labels = torch.tensor(np.concatenate([part.labels for part in unseen.parts.values()]))

    def measure(outcome: TrainResult, plan: Plan) -> Result:
        batches = zip(map(plan.config.spec.normaliser(), pixels.split(256)), labels.split(256), strict=True)
        found = analysis.retrieval(analysis.survey(outcome.model, batches, keep=len(labels)).latents, labels)
        return {"top5": 100 * found.top[5], "top1": 100 * found.top[1], "nmi": found.nmi}

    results = run_arms(study, plan, source.name, measure)
    findings = Findings({"Top-5": "top5", "Top-1": "top1", "NMI": "nmi"})
    setting = f"{half} unseen classes"
    findings.add(setting, results, {CONVOLUTION: f"+{_RETRIEVAL_GAIN}"})
    findings.judge(setting, results, CONVOLUTION, _RETRIEVAL_GAIN)
    findings.figures["differences"] = findings.plot_differences(results)
    return findings


def dissection(study: Study) -> Findings:
    """Count the channels of the last block that mark a concept's place."""
    source = study.source("images" if "images" in study.places else "cifar10")
    plan = resnet_plan(study, source, 10_000, 4)
    if folder := study.places.get("concepts"):
        pixels, masks = _concept_folder(Path(folder), plan.config.spec.pixels)
    else:
        study.depart(
            f"The concepts are {source.name}'s classes, pasted at known places, not a labelled set of scenes."
        )
        pixels, masks = _pasted(plan, study.pick(10, 500, 2000))

    def measure(outcome: TrainResult, plan: Plan) -> Result:
        normaliser = plan.config.spec.normaliser()
        normaliser.size = tuple(pixels.shape[1:3])
        blocks = [
            name
            for name, module in outcome.model.named_children()
            if any(isinstance(m, nn.Conv2d) for m in module.modules())
        ]
        found = analysis.dissect(outcome.model, blocks[-1], (normaliser(pixels), masks))
        detectors = found.detectors()
        return {
            "detectors": int(detectors.sum()),
            "concepts": int((detectors > 0).sum()),
            "each": detectors.tolist(),
        }

    results = run_arms(study, plan, zlib.crc32(masks.contiguous().numpy().data), measure)
    findings = Findings(
        {"Detectors": "detectors", "Concepts detected": "concepts", "Test accuracy": "accuracy"}
    )
    findings.add(source.name, results, {CONVOLUTION: "more"})
    each = {
        arm: (list(range(masks.shape[1])), runs[0]["each"])
        for arm, runs in results.items()
        if "each" in runs[0]
    }
    findings.figures["detectors"] = report.plot_lines({"Detectors of each concept": each}, "Concept")
    return findings


def _run_with_constraint(study: Study, measure: Measure) -> Arms:
    """``only`` may name the penalties or the constraint. The plain arm always runs."""
    plan, key = resnet_plan(study, study.source("cifar10"), 10_000, 4), "cifar10"
    chosen = study.chosen(["penalties", "constraint"])
    if "penalties" in chosen:
        results = run_arms(study, plan, key, measure)
    else:
        results = study.run_options(plan, {PLAIN: [{}]}, key, study.seeds(), measure)
    return {**results, **(run_constrained(study, plan, key, measure) if "constraint" in chosen else {})}


def _layer_figures(outcome: TrainResult, plan: Plan) -> Result:
    model, test = outcome.model, plan.data.test
    inputs, _ = next(iter(plan.loader(test.share(200 / len(test)))))
    layers = [
        layer
        for layer in analysis.summarise_layers(model, inputs[:1])
        if layer.name.endswith(("branch.0", ".conv1")) and layer.spectrum is not None
    ]
    with observing(model):
        pairs = [run_until(layer.name, model, inputs) for layer in layers]
    gains = [after.flatten(1).norm(dim=1) / before.flatten(1).norm(dim=1) for before, after in pairs]
    middle = layers[len(layers) // 2]
    assert middle.spectrum is not None
    return {
        "rank": np.mean([layer.stable_rank for layer in layers]),
        "gain": 100 * np.mean([(gain.std() / gain.mean()).item() for gain in gains]),
        "similarity": np.mean([layer.filter_similarity for layer in layers]),
        "redundancy": analysis.mean_off_diagonal(
            analysis.channel_correlations(model, middle.name, inputs[:8])
        ),
        "spectrum": (middle.spectrum / middle.spectrum[0])[
            torch.linspace(0, len(middle.spectrum) - 1, 21).long()
        ].tolist(),
    }


def _of_classes(source: Source, start: int, count: int) -> Source:
    parts = {}
    for name, part in source.parts.items():
        rows = np.flatnonzero((start <= part.labels) & (part.labels < start + count))
        images = [part.images[row] for row in rows] if isinstance(part.images, list) else part.images[rows]
        parts[name] = Part(images, part.labels[rows] - start)
    return dataclasses.replace(source, classes=source.classes[start : start + count], parts=parts)


def _pasted(plan: Plan, count: int) -> tuple[Tensor, Tensor]:
    """Return grey canvases with two test images on each, and a mask for each class."""
    test, random = plan.data.test, torch.Generator().manual_seed(0)
    height, width, channels = plan.config.spec.pixels.shape
    canvases = torch.full((count, _GRID, _GRID, height, width, channels), 127, dtype=test.store.dtype)
    cells = torch.zeros(count, len(plan.data.classes), _GRID, _GRID, dtype=torch.bool)
    for canvas, cell in zip(canvases, cells, strict=True):
        places = torch.randperm(_GRID**2, generator=random)[:_PASTED]
        rows = torch.randint(len(test), (_PASTED,), generator=random)
        canvas[places // _GRID, places % _GRID] = test.pixels(rows)
        cell[test.labels[rows], places // _GRID, places % _GRID] = True
    pixels = canvases.transpose(2, 3).reshape(count, _GRID * height, _GRID * width, channels)
    return pixels, cells.repeat_interleave(8, 2).repeat_interleave(8, 3)


def _concept_folder(folder: Path, form: PixelFormat) -> tuple[Tensor, Tensor]:
    """Read ``images/NAME.jpg``, and ``masks/CONCEPT/NAME.png`` for each concept in it, white where it is."""
    files = list(image_files(folder / "images")) if (folder / "images").is_dir() else []
    concepts = sorted(path for path in folder.glob("masks/[!.]*") if path.is_dir())
    if not (files and concepts):
        raise InputError(f"{folder} must hold images/NAME.jpg and masks/CONCEPT/NAME.png.")
    row_of = {file.stem: row for row, file in enumerate(files)}
    masks = torch.zeros(len(files), len(concepts), 56, 56, dtype=torch.bool)
    for index, concept in enumerate(concepts):
        if own := [file for file in image_files(concept) if file.stem in row_of]:
            masks[[row_of[file.stem] for file in own], index] = (
                to_pixels(own, PixelFormat(56, 56, 1))[..., 0] > 127
            )
    side = max(112, form.height)
    return to_pixels(files, dataclasses.replace(form, height=side, width=side)), masks
