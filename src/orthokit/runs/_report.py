"""The page that describes a finished run."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from orthokit import analysis, report
from orthokit._core.isolation import seeded
from orthokit.data import Split
from orthokit.report import Picture, Section
from orthokit.runs._heat_maps import heat_maps
from orthokit.runs._summary import summary, warnings
from orthokit.training import Plan, TrainResult

Preface = tuple[str, Sequence[Section]]

_MISTAKES = 16
_LATENT_SECONDS = 1.5


def write_report(path: Path, plan: Plan, result: TrainResult, preface: Preface | None = None) -> None:
    """Write the page. A comparison gives its own verdict and sections as a ``preface``."""
    test, classes, radius = result.test, result.spec.classes, result.spec.certify
    verdict, facts = _headline(plan, result)
    sections = [Section("", facts)]
    if preface is not None:
        verdict, sections = preface[0], [*preface[1], Section("The best model", [verdict, *facts])]
    if radius is not None:
        sections.append(report.certified_section(test.correct, test.radius, radius))
    if len(result.history) > 1:
        kept = f"The weights are those of epoch {result.kept_epoch}."
        sections.append(Section("Training", [kept], [report.plot_curves(result.history)]))
    sections += report.class_sections(test.labels, test.predicted, classes)
    sections.append(report.threshold_section(test.correct, test.confidence))
    if mistakes := _mistakes(plan, result):
        note = (
            "Some may be wrong labels. Red marks the places that most favoured the prediction over the label."
        )
        sections.append(Section("Worst mistakes", [note], pictures=mistakes))
    settings = (
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in plan.config.settings.items()
        if value is not None
    )
    sections += [*_model_sections(result), Section("Options", code="  ".join(settings))]
    report.write_page(
        path, f"orthokit {'compare' if preface else 'train'} {plan.source.name}", verdict, sections
    )


def _headline(plan: Plan, result: TrainResult) -> tuple[str, list[str]]:
    from scipy.stats import binomtest

    metrics, test = result.metrics, result.test
    # Copies of a picture, and the images of a group, are one draw.
    families = (result.data.test or result.data.train).identities.families
    draws = len(test.labels) - len(families) + len(set(families.tolist()))
    low, high = binomtest(round(draws * metrics["test_accuracy"]), draws).proportion_ci(method="wilson")
    which = "images, each by a head fitted without it," if metrics["cross_validated"] else "test images"
    verdict = f"{metrics['test_accuracy']:.1%} of {len(test.labels):,} {which} are classified correctly."
    facts = [
        f"The 95% interval is {low:.1%} to {high:.1%}. Always naming the commonest class would score "
        f"{test.labels.bincount().max() / len(test.labels):.1%}. The mean over classes is "
        f"{metrics['balanced_test_accuracy']:.1%}."
    ]
    if overlap := metrics["test_images_in_training"]:
        unseen = metrics["unseen_test_accuracy"]
        rest = "which is all of them" if unseen is None else f"and without those it is {unseen:.1%}"
        verdict += f" But the model has seen {overlap:,} of them, {rest}."
    if metrics["calibration_error"] is not None:
        facts.append(f"Confidences are off by {100 * metrics['calibration_error']:.1f} points on average.")
    if test.unknown.any():
        facts.append(f"{int(test.unknown.sum()):,} of these images are flagged as unknown.")
    facts.append(f"Training took {result.seconds:.1f} s.")
    return verdict, [
        " ".join(facts),
        " ".join(summary(plan, counts=metrics["images"]["train"] == len(plan.data.train))),
        *warnings(plan, report.short_origin),
    ]


def _mistakes(plan: Plan, result: TrainResult) -> list[Picture]:
    split, classes, device = result.data.test or result.data.train, result.spec.classes, plan.world.device
    found = result.test.take(slice(len(split)))
    if not (count := min(_MISTAKES, int((~found.correct).sum()))):
        return []
    rows = found.loss.masked_fill(found.correct, -math.inf).topk(count).indices
    worst, pixels = found.take(rows), split.pixels(rows)
    inputs = result.spec.normaliser()(pixels).to(device)
    heat = heat_maps(result.model, inputs, worst.predicted.to(device), worst.labels.to(device))
    return [
        Picture(
            pixels[number],
            (
                f"Labelled {classes[worst.labels[number]]}",
                f"Predicted {classes[worst.predicted[number]]}, {worst.confidence[number]:.0%}",
                report.short_origin(split.origins[row]),
            ),
            None if heat is None else heat[number],
        )
        for number, row in enumerate(rows.tolist())
    ]


def _model_sections(result: TrainResult) -> list[Section]:
    if (bank := result.bank) is not None:  # The body is as it was published, and its features are at hand.
        rows = report.map_rows(bank.labels)
        with seeded(0, torch.device("cpu")):  # The map shows what a head reads, so any head will do.
            head = torch.nn.Linear(bank.features.shape[1], len(bank.classes))
        return report.latent_sections(
            analysis.survey(head, (bank.features[rows], bank.labels[rows])), bank.classes
        )
    found = analysis.survey(result.model, _map_batches(result.data.test, result))
    example = next(_map_batches(result.data.test, result))[0][:1]
    layers = analysis.summarise_layers(result.model, example, glance=True)
    note = "Some layers' singular values, on a coarse grid. orthokit inspect measures every layer in full."
    return [
        *report.latent_sections(found, result.spec.classes),
        Section("Spectra", [note], [report.plot_spectra({"": layers})]),
    ]


def _map_batches(test: Split, result: TrainResult) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield test images for the map, for as long as a large model can be afforded."""
    shown = test.take(report.map_rows(test.labels))
    normaliser, end = result.spec.normaliser(), time.perf_counter() + _LATENT_SECONDS
    for pixels, labels in zip(shown.batches(25), shown.labels.split(25), strict=True):
        yield normaliser(pixels), labels
        if time.perf_counter() > end:
            return
