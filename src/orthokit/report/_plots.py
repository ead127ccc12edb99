"""Plots of training, of comparisons and of layers."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from orthokit.analysis import LayerSummary
from orthokit.report._figures import BLUE, GREY, RED, heat_map, label, layer_title, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Lines = Mapping[str, tuple[Sequence[float], Sequence[float]]]

_MOST_SPECTRA = 12


def plot_lines(panels: Mapping[str, Lines], x_label: str) -> "Figure":
    """Draw a panel for each title, with a line for each name's ``(x, y)`` values."""
    from matplotlib.ticker import MaxNLocator

    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure, axes = new_figure(min(10, 4.8 * columns), 0.3 + 3 * rows, columns, rows)
    for one, (title, lines) in zip(axes, panels.items(), strict=False):
        for name, (x, y) in lines.items():
            one.plot(x, y, marker="o" if len(x) <= 12 else None, markersize=4, label=label(name, 45))
        whole = all(isinstance(value, int) for x, _ in lines.values() for value in x)
        one.xaxis.set_major_locator(MaxNLocator(6, integer=whole, min_n_ticks=1))
        one.set_title(label(title, 55), fontsize=10)
        one.set_xlabel(x_label)
        one.grid(alpha=0.25)
    for unused in axes[len(panels) :]:
        unused.remove()
    if len(next(iter(panels.values()))) > 1:
        handles = axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=1 + columns, fontsize=8, frameon=False)
    return figure


def plot_curves(history: Sequence[Mapping[str, Any]]) -> "Figure":
    """Draw the training loss and the validation accuracy, from the rows of a run's history."""
    panels: dict[str, dict[str, tuple[list[float], list[float]]]] = {}
    for title, column, scale in (
        ("Training loss", "loss", 1),
        ("Validation accuracy, %", "validation_accuracy", 100),
    ):
        for row in history:
            if row[column] not in (None, ""):
                x, y = panels.setdefault(title, {}).setdefault(f"member {row.get('member')}", ([], []))
                x.append(int(row["epoch"]))
                y.append(scale * float(row[column]))
    return plot_lines(panels, "Epoch")


def plot_differences(
    differences: Mapping[str, tuple[float, float]], title: str = "Test accuracy"
) -> "Figure":
    """Draw each name's difference from a baseline, given with its interval's half width."""
    figure, (axes,) = new_figure(8, 1.1 + 0.4 * len(differences))
    for place, (mean, reach) in enumerate(differences.values()):
        colour = GREY if abs(mean) <= reach else BLUE if mean > 0 else RED
        axes.errorbar(
            mean, place, xerr=reach if math.isfinite(reach) else None, fmt="o", color=colour, capsize=4
        )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(differences)), [label(name, 45) for name in differences], fontsize=10)
    axes.set(xlabel=f"{title}, less the baseline's", ylim=(len(differences) - 0.5, -0.5))
    return figure


def plot_spectra(models: Mapping[str, Sequence[LayerSummary]]) -> "Figure":
    """Draw up to twelve layers' singular values, over their largest. An orthogonal layer is flat at 1."""
    measured = {
        name: [layer for layer in layers if layer.spectrum is not None] for name, layers in models.items()
    }
    count = max(1, min(_MOST_SPECTRA, *map(len, measured.values())))
    columns = min(4, count)
    rows = math.ceil(count / columns)
    figure, axes = new_figure(max(4, 2.5 * columns), 0.5 + 1.9 * rows, columns, rows)
    titles: list[dict[str, None]] = [{} for _ in axes]
    for name, layers in measured.items():
        for place, index in enumerate(
            np.linspace(0, len(layers) - 1, count).round().astype(int) if layers else ()
        ):
            values = np.asarray(layers[index].spectrum)
            axes[place].plot(np.linspace(0, 100, len(values)), values / (values[0] or 1), label=label(name))
            titles[place][label(layer_title(layers[index].name))] = None
    for one, names in zip(axes[:count], titles, strict=False):
        one.set(ylim=(0, 1.05), xticks=(0, 50, 100), yticks=(0, 0.5, 1))
        one.set_title("\n".join(names), fontsize=9)
    for unused in axes[count:]:
        unused.remove()
    figure.supxlabel("Singular values in order, % of all", fontsize=10)
    figure.supylabel("Share of the largest", fontsize=10)
    if len(models) > 1:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure


def plot_redundancy(correlations: Mapping[str, Tensor]) -> "Figure":
    """Draw each name's matrix of :func:`orthokit.analysis.channel_correlations`."""
    figure, axes = new_figure(1 + 3 * len(correlations), 3.2, len(correlations))
    for one, (name, matrix) in zip(axes, correlations.items(), strict=True):
        image = heat_map(one, matrix, vmin=-1, vmax=1)
        one.set_title(label(layer_title(name)), fontsize=10)
        one.set_xlabel("Channel")
    figure.colorbar(image, ax=axes, shrink=0.8, label="Correlation")
    return figure
