"""Which of a model's layers can be held orthogonal."""

from typing import Any

from torch import nn

from orthokit._core.errors import InputError
from orthokit.operators import Layer, layer_roles, stored_weight
from orthokit.penalties import Selection, select

Row = tuple[str, Layer, str | None]


def select_layers(model: nn.Module, layers: Selection, example: Any = None) -> list[Row]:
    """Return each layer's name, the layer, and the reason to skip it. ``auto`` is all but the head."""
    rows = select(model, "all" if layers == "auto" else layers)
    if layers == "auto" and len(rows) > 1:  # A lone layer is its own head, and is still meant.
        roles = layer_roles(model, example)
        rows = [(name, layer, "a head" if roles.get(layer) == "head" else why) for name, layer, why in rows]
    rows = [(name, layer, reason or _obstacle(layer)) for name, layer, reason in rows]
    if all(reason for _, _, reason in rows):
        reasons = "; ".join(sorted({str(reason) for _, _, reason in rows}))
        raise InputError(f"layers={layers!r} leaves no layer to make orthogonal ({reasons}).")
    return rows


def _obstacle(layer: Layer) -> str | None:
    if hasattr(layer.weight, "full_tensor"):
        raise InputError("A sharded weight cannot be held orthogonal. Use DistributedDataParallel, not FSDP.")
    return "its weight is parametrised" if stored_weight(layer) is None else None
