"""Plots of classes. With many classes, each shows those that matter most."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize

from orthokit.analysis import tsne
from orthokit.report._figures import BLUE, GREY, MOST_NAMED, RED, heat_map, label, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAP_POINTS, MAP_CLASSES = 300, 20
_MOST_CODES = 200


def class_accuracies(labels: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the classes that have samples, from the least accurate, with their accuracies and counts."""
    present, index, counts = labels.unique(return_inverse=True, return_counts=True)
    accuracies, order = (index.bincount((labels == predicted).double()) / counts).sort(stable=True)
    return present[order], accuracies, counts[order]


def plot_confusion(labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> "Figure":
    """Draw the confusion matrix, or of many classes the part with the commonest mistakes."""
    shown = list(range(len(classes)))
    if len(classes) > MOST_NAMED:
        pairs, counts = (labels * len(classes) + predicted)[labels != predicted].unique(return_counts=True)
        worst = (
            part
            for pair in pairs[counts.argsort(descending=True)].tolist()
            for part in divmod(pair, len(classes))
        )
        shown = list(dict.fromkeys([*worst, *shown]))[:20]
    rows, columns = ((values[:, None] == torch.tensor(shown)).float() for values in (labels, predicted))
    matrix, names = rows.T @ columns, [classes[index] for index in shown]
    shares = matrix / rows.sum(0).clamp_min(1)[:, None]
    side = 2.8 + 0.2 * len(shown)
    figure, (axes,) = new_figure(side + 0.3, side)
    heat_map(axes, shares.sqrt(), names, names, cmap="Blues", vmin=0, vmax=1)
    for row, column in matrix.nonzero().tolist():
        colour = "white" if shares[row, column] > 0.35 else "black"
        text = f"{matrix[row, column]:.0f}"
        axes.text(column, row, text, ha="center", va="center", size=7.5, color=colour, in_layout=False)
    axes.set(xlabel="Predicted", ylabel="True")
    return figure


def plot_class_accuracy(labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> "Figure":
    """Draw each class's accuracy, from the lowest."""
    order, accuracies, _ = class_accuracies(labels, predicted)
    if len(order) > MOST_NAMED:
        figure, (axes,) = new_figure(3.4, 3.4)
        axes.stairs(100 * accuracies.numpy(), fill=True, color=BLUE)
        axes.set(
            xlabel="Classes, from the least accurate",
            ylabel="Accuracy, %",
            ylim=(0, 100),
            xlim=(0, len(order)),
        )
        return figure
    figure, (axes,) = new_figure(4.6, 1 + 0.28 * len(order))
    axes.bar_label(axes.barh(range(len(order)), 100 * accuracies.numpy(), color=BLUE), fmt=" %.1f", size=8)
    axes.set_yticks(range(len(order)), [label(classes[index]) for index in order])
    axes.set(xlabel="Accuracy, %", xlim=(0, 112), xticks=range(0, 101, 25))
    axes.invert_yaxis()
    return figure


def plot_latent_map(latents: Tensor, labels: Tensor, classes: Sequence[str]) -> "Figure":
    """Draw a t-SNE map of up to 300 latents of up to 20 classes."""
    from matplotlib import colormaps

    rows = map_rows(labels)
    points, labels = latents[rows].float().cpu(), labels[rows].cpu()
    if len(points) > 3:
        points = tsne(torch.cdist(points, points).square()[None], min(20, (len(points) - 1) / 3))[0]
    figure, (axes,) = new_figure(5.6, 4.2)
    for number, index in enumerate(labels.unique().tolist()):
        own = points[labels == index].numpy()
        style = {"color": colormaps["tab10"](number % 10), "marker": "o^"[number // 10], "alpha": 0.8}
        axes.scatter(own[:, 0], own[:, -1], 16, label=label(classes[index]), **style)  # type: ignore[arg-type]
    axes.set_axis_off()
    figure.legend(loc="outside right upper", fontsize=8, frameon=False, handletextpad=0)
    return figure


def map_rows(labels: Tensor) -> Tensor:
    """Return the samples that a map shows: a random choice, from evenly spaced classes."""
    present = labels.unique()
    shown = present[torch.linspace(0, len(present) - 1, min(MAP_CLASSES, len(present))).round().long()]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return order[torch.isin(labels, shown).cpu()[order]][:MAP_POINTS]


def plot_code_correlations(codes: Tensor, classes: Sequence[str] = ()) -> "Figure":
    """Draw the cosine between each two of the first 200 rows: class codes, or a classifier's weights."""
    units = normalize(codes[:_MOST_CODES].float())
    figure, (axes,) = new_figure(*((5, 4.2) if len(units) > 4 else (4, 3)))
    figure.colorbar(
        heat_map(axes, units @ units.T, classes, classes, vmin=-1, vmax=1), shrink=0.8, label="Cosine"
    )
    return figure


def plot_mean_latents(means: Tensor, codes: Tensor | None, classes: Sequence[str]) -> "Figure":
    """Draw the first 25 classes' mean latents, beside their codes if there are any."""
    panels = {"Mean latent": means} | ({} if codes is None else {"Code": codes})
    reach = float((means if codes is None else codes).abs().max()) or 1
    figure, axes = new_figure(10, 1.2 + 0.2 * min(MOST_NAMED, len(means)), len(panels))
    for one, (title, values) in zip(axes, panels.items(), strict=True):
        image = heat_map(
            one, values[:MOST_NAMED], classes[:MOST_NAMED], vmin=-reach, vmax=reach, aspect="auto"
        )
        one.set_title(title, fontsize=10)
    for one in axes[1:]:
        one.set_yticks([])
    figure.colorbar(image, ax=axes)
    return figure


def plot_margins(margins: Tensor) -> "Figure":
    """Draw how many samples have each decision margin. Those below zero are mistakes."""
    figure, (axes,) = new_figure(5, 3.2)
    edges, counts = torch.linspace(-1, 1, 41), margins.float().histc(40, -1, 1)
    axes.bar(edges[:-1].numpy(), counts.numpy(), 0.05, align="edge", color=[RED] * 20 + [BLUE] * 20, log=True)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set(xlabel="Probability of the label, less the likeliest other", ylabel="Samples")
    return figure
