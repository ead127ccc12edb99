"""The table of a penalty's layers."""

from dataclasses import dataclass

from orthokit._core.tables import Table


@dataclass(frozen=True)
class LayerReport:
    """One layer: its penalty before the strength is applied, or why it has none."""

    name: str
    shape: tuple[int, ...]
    error: float | None
    skipped: str | None


class PenaltyReport(tuple[LayerReport, ...]):
    """A :class:`LayerReport` for each layer. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("layer", "weight", "error")]
        for layer in self:
            result = f"skipped ({layer.skipped})" if layer.skipped else f"{layer.error:.4g}"
            rows.append((layer.name or "(model)", "×".join(map(str, layer.shape)), result))
        return str(Table(rows[0], rows[1:]))
