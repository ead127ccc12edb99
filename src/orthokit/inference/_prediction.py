"""What ``predict`` says of one image."""

from pathlib import Path
from typing import NamedTuple, Self


class _Columns(NamedTuple):
    path: Path | None
    label: str
    confidence: float


class Prediction(_Columns):
    """A likely class of one image. It unpacks as ``(path, label, confidence)``. Only a file has a path.

    Attributes:
        unknown: Whether the image is unlike those that the model learnt from. Its confidence is then low.
            None from a model of version 0.2 or older, which cannot tell.
        radius: From a certified run, the L2 length below which no change of the image alters its top label.
            It is 0 in an image's later rows.
    """

    unknown: bool | None = None
    radius: float | None = None

    def __new__(
        cls,
        path: Path | None,
        label: str,
        confidence: float,
        unknown: bool | None = None,
        radius: float | None = None,
    ) -> Self:
        self = super().__new__(cls, path, label, confidence)
        self.unknown, self.radius = unknown, radius
        return self

    def __repr__(self) -> str:
        fields = self._asdict() | {name: value for name, value in vars(self).items() if value is not None}
        return f"Prediction({', '.join(f'{name}={value!r}' for name, value in fields.items())})"
