"""Draws the README's picture from the tables in the docs: ``python docs/lead.py``."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
OURS, THEIRS = "#1f6fb2", "#b4b9c0"


def table(page, title):
    """Return the cells of the page's first table that has a column with this title."""
    lines = next(
        block for block in (DOCS / page).read_text("utf-8").split("\n\n") if f"| {title} |" in block
    ).splitlines()
    return [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines[2:]]


def number(cell):
    return float(re.match(r"[\d,.]+", cell)[0].replace(",", ""))


def certified():
    """Return each library's best certified accuracy in the longest time that all were given."""
    best = {}
    for library, *_, accuracy in table("certified.md", "Optimiser, rate"):
        name = library.split()[0]
        best[name] = max(best.get(name, 0), number(accuracy))
    return best


def ratios():
    """Return each job's ratios of the peer's time to ours, one for each size or set."""
    photos = [row for row in table("photos.md", "fastai: errors, %") if row[8]]
    return {
        "Train on ten photos a class\nagainst fastai": [number(row[8]) / number(row[2]) for row in photos],
        "Keep a convolution orthogonal\nagainst orthogonium": [
            min(map(number, row[3:5])) / number(row[1]) for row in table("constraint.md", "AOC / default")
        ],
        "Penalise ResNet-18 and -50\nagainst a direct conv2d": [
            number(row[3]) for row in table("benchmarks/layers.md", "Direct peak, MB")[:2]
        ],
        "Find a layer's spectrum\nagainst orthogonium": [
            number(row[4]) for row in table("benchmarks/layers.md", "`singular_values`, ms")
        ],
    }


def draw():
    figure = Figure((10, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    accuracies, speeds = certified(), ratios()
    colours = [OURS if name == "orthokit" else THEIRS for name in accuracies]
    left.bar_label(
        left.barh(list(accuracies), accuracies.values(), 0.55, color=colours), fmt="%.1f%%", padding=4
    )
    left.set_title("CIFAR-10 images proved robust\nafter one CPU-minute", loc="left", fontweight="bold")
    bars = right.barh(list(speeds), [min(one) for one in speeds.values()], 0.55, color=OURS)
    right.bar_label(bars, [f"{min(one):.1f}× to {max(one):.1f}×" for one in speeds.values()], padding=4)
    right.axvline(1, color="white", linestyle=":")
    right.set_title(
        "Times as fast, on a CPU\n(bars: the worst case; dots: the peer)", loc="left", fontweight="bold"
    )
    for axes in (left, right):
        axes.invert_yaxis()
        axes.margins(x=0.3)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    return figure


if __name__ == "__main__":
    draw().savefig(DOCS / "lead.png", dpi=130)
