"""One HTML page that needs no network, and on which users' text stays text."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from orthokit._core.files import replace_files
from orthokit._core.tables import Table
from orthokit.report._figures import png

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_THUMBNAIL_SIDE = 128


@dataclass(frozen=True)
class Picture:
    """``(height, width, channels)`` pixels, and the lines of a caption. Floats are scaled to their range."""

    pixels: Tensor | None
    caption: Sequence[str]
    heat: Tensor | None = None
    """A coarse map, whose upper half is drawn in red on a second copy."""


@dataclass(frozen=True)
class Section:
    """A heading, and under it paragraphs, figures, tables and pictures, in that order."""

    title: str
    text: Sequence[str] = ()
    figures: Sequence["Figure"] = ()
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    code: str = ""


def short_origin(origin: Any) -> str:
    """Name a sample without the folders above its class, which a shared page should not reveal."""
    return "/".join(origin.parts[-2:]) if isinstance(origin, Path) else f"number {origin}"


def render(title: str, verdict: str, sections: Sequence[Section], template: str = "page.html") -> str:
    """Return a page with the verdict first. The template ``sections.html`` gives the sections alone."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("orthokit.report", "templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"figure": lambda figure: _address(png(figure)), "thumbnail": _thumbnail}
    return environment.get_template(template).render(title=title, verdict=verdict, sections=sections)


def write_page(path: Path, title: str, verdict: str, sections: Sequence[Section]) -> None:
    """Save a page."""
    replace_files({path: render(title, verdict, sections).encode(errors="replace")})


def _thumbnail(pixels: Any, heat: Tensor | None = None) -> str:
    from PIL import Image

    pixels = pixels.cpu()
    if pixels.is_floating_point():
        pixels = (255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-30)).byte()
    image = Image.fromarray(pixels.squeeze(2).contiguous().numpy())
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    if heat is not None:
        heat = (heat - heat.median()).clamp_min(0)  # What all places have in common locates nothing.
        strength = (170 * heat / heat.max().clamp_min(1e-30)).byte().numpy(force=True)
        mask = Image.fromarray(strength).resize(image.size, Image.Resampling.BILINEAR)
        image = Image.composite(Image.new("RGB", image.size, "red"), image.convert("L").convert("RGB"), mask)
    image.save(buffer := io.BytesIO(), "png")
    return _address(buffer.getvalue())


def _address(image: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(image).decode()
