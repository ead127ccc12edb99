"""The page that describes a finished run."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from orthokit import analysis, report
from orthokit.report import Picture, Section
from orthokit.runs._summary import summary, warnings
from orthokit.training import Plan, TrainResult

Preface = tuple[str, Sequence[Section]]

_MISTAKES = 16
_LATENT_SECONDS = 1.5


def write_report(path: Path, plan: Plan, outcome: TrainResult, preface: Preface | None = None) -> None:
    """Write the page. A comparison gives its own verdict and sections as a ``preface``."""
    from scipy.stats import binomtest

    metrics, test, classes = outcome.metrics, outcome.test, plan.data.classes
    low, high = binomtest(int(test.correct.sum()), len(test.labels)).proportion_ci(method="wilson")
    verdict = f"{metrics['test_accuracy']:.1%} of {len(test.labels):,} test images are classified correctly."
    facts = [
        f"The 95% interval is {low:.1%} to {high:.1%}. Always naming the commonest class would score "
        f"{test.labels.bincount().max() / len(test.labels):.1%}. The mean over classes is "
        f"{metrics['balanced_test_accuracy']:.1%}, and confidences are off by "
        f"{100 * metrics['calibration_error']:.1f} points on average. "
        f"Training took {metrics['seconds']:.1f} s.",
        " ".join(summary(plan)),
        *warnings(plan, report.short_origin),
    ]
    sections = [Section("", facts)]
    if preface is not None:
        verdict, sections = preface[0], [*preface[1], Section("The best model", [verdict, *facts])]
    if len(outcome.history) > 1:
        kept = f"The weights are those of epoch {metrics['kept_epoch']}."
        sections.append(Section("Training", [kept], [report.plot_curves(outcome.history)]))
    sections += report.class_sections(test.labels, test.predicted, classes)
    if mistakes := _mistakes(plan, outcome):
        sections.append(Section("Worst mistakes", ["Some may be wrong labels."], pictures=mistakes))
    found = analysis.survey(outcome.model, _map_batches(plan))
    layers = analysis.summarise_layers(outcome.model, next(_map_batches(plan))[0][:1], glance=True)
    note = "Some layers' singular values, on a coarse grid. orthokit inspect measures every layer in full."
    settings = (
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in plan.config.settings.items()
        if value is not None
    )
    sections += [
        *report.latent_sections(found, classes),
        Section("Spectra", [note], [report.plot_spectra({"": layers})]),
        Section("Options", code="  ".join(settings)),
    ]
    report.write_page(
        path, f"orthokit {'compare' if preface else 'train'} {plan.source.name}", verdict, sections
    )


def _mistakes(plan: Plan, outcome: TrainResult) -> list[Picture]:
    answers, test, classes = outcome.test, plan.data.test, plan.data.classes
    count = min(_MISTAKES, int((~answers.correct).sum()))
    rows = answers.loss.masked_fill(answers.correct, -math.inf).topk(count).indices
    return [
        Picture(
            pixels,
            (
                f"Labelled {classes[answers.labels[row]]}",
                f"Predicted {classes[answers.predicted[row]]}, {answers.confidence[row]:.0%}",
                report.short_origin(test.origins[row]),
            ),
        )
        for row, pixels in zip(rows.tolist(), test.pixels(rows), strict=True)
    ]


def _map_batches(plan: Plan) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield test images for the map, for as long as a large model can be afforded."""
    shown = plan.data.test.take(report.map_rows(plan.data.test.labels).numpy())
    normaliser, end = plan.config.spec.normaliser(), time.perf_counter() + _LATENT_SECONDS
    for pixels, labels in zip(shown.batches(25), shown.labels.split(25), strict=True):
        yield normaliser(pixels), labels
        if time.perf_counter() > end:
            return
