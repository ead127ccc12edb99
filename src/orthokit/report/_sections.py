"""The parts of a page that training and inspection share."""

from collections.abc import Sequence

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

_LISTED = 12


def class_sections(labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> list[Section]:
    """Return the confusion matrix and each class's accuracy."""
    order, accuracies, counts = (part[:_LISTED].tolist() for part in class_accuracies(labels, predicted))
    rows = []
    for index, accuracy, count in zip(order, accuracies, counts, strict=True):
        if accuracy < 1:
            rival = classes[int(predicted[(labels == index) & (predicted != index)].mode().values)]
            rows.append((classes[index], f"{accuracy:.1%}", f"{count:,}", rival))
    many = len(classes) > MOST_NAMED
    return [
        Section(
            "Classes",
            [f"Of {len(classes):,} classes, the matrix shows those in the commonest mistakes."] * many,
            [plot_confusion(labels, predicted, classes), plot_class_accuracy(labels, predicted, classes)],
            [Table(("Least accurate classes", "Accuracy", "Samples", "Most often taken for"), rows)]
            if rows
            else [],
        )
    ]


def latent_sections(found: Survey, classes: Sequence[str]) -> list[Section]:
    """Return the map of the latents, and how the classes' directions correlate."""
    directions = found.codes
    if directions is None:
        present = found.labels.unique()
        directions = found.mean_latents[present] - found.mean_latents[present].mean(0)
    names = classes if found.codes is not None else [classes[index] for index in found.labels.unique()]
    text = (
        "A t-SNE map of what the classifier reads"
        + f", for {MAP_CLASSES} of the classes" * (len(classes) > MAP_CLASSES)
        + ". Beside it, the cosines between "
        + ("the classes' codes." if found.codes is not None else "the classes' centred mean latents.")
    )
    figures = [
        plot_latent_map(found.latents, found.labels[found.rows], classes),
        plot_code_correlations(directions, names),
    ]
    return [Section("Latents", [text], figures)]
