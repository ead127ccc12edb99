"""The parts of a page that training and inspection share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orthokit._core.tables import Table
from orthokit.analysis import Survey
from orthokit.report._class_plots import (
    MAP_CLASSES,
    class_accuracies,
    plot_class_accuracy,
    plot_code_correlations,
    plot_confusion,
    plot_latent_map,
)
from orthokit.report._figures import MOST_NAMED
from orthokit.report._page import Section
from orthokit.report._plots import plot_lines

_MOST_LISTED = 2000
_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def class_sections(labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> list[Section]:
    """Return the confusion matrix, and each class's precision and recall, from the lowest recall."""
    order, recalls, counts = (part[:_MOST_LISTED].tolist() for part in class_accuracies(labels, predicted))
    named, rows = predicted.bincount(minlength=len(classes)).tolist(), []
    for index, recall, count in zip(order, recalls, counts, strict=True):
        rivals = predicted[(labels == index) & (predicted != index)]
        precision = f"{recall * count / named[index]:.1%}" if named[index] else "–"
        rival = classes[int(rivals.mode().values)] if len(rivals) else ""
        rows.append((classes[index], precision, f"{recall:.1%}", f"{count:,}", rival))
    text = [f"Of {len(classes):,} classes, the matrix shows those in the commonest mistakes."]
    return [
        Section(
            "Classes",
            text if len(classes) > MOST_NAMED else [],
            [plot_confusion(labels, predicted, classes), plot_class_accuracy(labels, predicted, classes)],
            [Table(("Class", "Precision", "Recall", "Samples", "Most often taken for"), rows)],
        )
    ]


def threshold_section(correct: Tensor, confidence: Tensor) -> Section:
    """Return the accuracy against the fraction of images kept, when those of low confidence are set aside."""
    rows = []
    for threshold in _THRESHOLDS:
        if len(kept := correct[confidence >= threshold].double()):
            rows.append((f"{threshold:g}", f"{len(kept) / len(correct):.1%}", f"{kept.mean():.1%}"))
    counts = (
        torch.linspace(len(correct) / 20, len(correct), 96).ceil().long().clamp_max(len(correct)).unique()
    )
    hits = correct[confidence.argsort(descending=True)].cumsum(0)[counts - 1]
    line = (100 * counts / len(correct)).tolist(), (100 * hits / counts).tolist()
    return Section(
        "Choosing a threshold",
        ["Setting aside the images of low confidence, for a person to check, leaves the rest more accurate."],
        [plot_lines({"Accuracy of the images kept, %": {"": line}}, "Images kept, %")],
        [Table(("Least confidence", "Images kept", "Their accuracy"), rows)],
    )


def certified_section(correct: Tensor, radii: Tensor, target: float) -> Section:
    """Return the certified accuracy against the radius."""
    grid = torch.linspace(0, 4 * target, 81)
    accuracies = (100 * (correct & (radii > grid[:, None])).double().mean(1)).tolist()
    text = (
        f"{accuracies[20]:.1f}% of the test images are classified correctly, and provably stay so under any "
        f"change of L2 length up to {target:.4g}, with pixels from 0 to 1."
    )
    figure = plot_lines({"Certified accuracy, %": {"": (grid.tolist(), accuracies)}}, "Radius")
    return Section("Certified robustness", [text], [figure])


def latent_sections(found: Survey, classes: Sequence[str]) -> list[Section]:
    """Return the map of the latents, and how the classes' directions correlate."""
    directions = found.codes
    if directions is None:
        present = found.labels.unique()
        directions = found.mean_latents[present] - found.mean_latents[present].mean(0)
    names = classes if found.codes is not None else [classes[index] for index in found.labels.unique()]
    text = (
        "A t-SNE map of what the classifier reads"
        + (f", for {MAP_CLASSES} of the classes" if len(classes) > MAP_CLASSES else "")
        + ". Beside it, the cosines between "
        + ("the classes' codes." if found.codes is not None else "the classes' centred mean latents.")
    )
    figures = [
        plot_latent_map(found.latents, found.labels[found.rows], classes),
        plot_code_correlations(directions, names),
    ]
    return [Section("Latents", [text], figures)]
