"""What all plots share. None touches pyplot or its global state."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, RED, GREY = "#2166ac", "#b2182b", "#777777"
MOST_NAMED = 25
"""The most classes that an axis can name legibly."""


def new_figure(width: float, height: float, columns: int = 1, rows: int = 1) -> tuple["Figure", list["Axes"]]:
    """Return a figure of this size in inches, and its axes."""
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
        one.tick_params(labelsize=8.5)
    return figure, axes


def label(name: str, longest: int = 26) -> str:
    """Return a user's text as a short label, which matplotlib neither typesets nor drops from a legend."""
    name = "".join(character if character.isprintable() else " " for character in name)
    if len(name) > longest:
        name = (
            name[: longest // 6] + "…" + name[longest // 6 + 1 - longest :]
        )  # Long names differ at the end.
    return (" " if name.startswith("_") else "") + name.replace("$", r"\$")


def layer_title(name: str) -> str:
    """Return a layer's name so that it reads as one: in a ``Sequential``, it is a bare number."""
    return f"layer {name}" if name[:1].isdigit() else name


def heat_map(
    axes: "Axes", values: Tensor, rows: Sequence[str] = (), columns: Sequence[str] = (), **style: Any
) -> Any:
    """Draw a matrix, naming its rows and columns if they are few."""
    style.setdefault("cmap", "RdBu_r")
    image = axes.imshow(values.numpy(force=True), interpolation="nearest", **style)
    if 0 < len(rows) <= MOST_NAMED:
        axes.set_yticks(range(len(rows)), [label(name) for name in rows])
    if 0 < len(columns) <= MOST_NAMED:
        slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(
            range(len(columns)), map(label, columns), **slant if max(map(len, columns)) > 2 else {}
        )
    return image


def png(figure: "Figure") -> bytes:
    """Draw a figure."""
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph|Matplotlib currently"
        )  # The page's tables have such names whole.
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
