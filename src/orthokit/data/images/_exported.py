"""The input of an exported model: its description, and images turned into it."""

import json
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from orthokit._core.errors import InputError
from orthokit.data.images._format import PixelFormat
from orthokit.data.images._pixels import to_pixels

_One = str | PathLike[str] | bytes | Image.Image


def input_description(form: PixelFormat) -> dict[str, Any]:
    """Return what an export's ``input`` metadata holds."""
    return {
        "shape": ["batch", form.channels, form.height, form.width],
        "type": "float32",
        "channels": "RGB" if form.channels == 3 else "grey",
        "scale": "as the training arrays" if form.white is None else "0 to 1",
        "resize": "stretch, bilinear with antialiasing",
        "files": "upright, in sRGB, and on white where transparent",
        "white": form.white,
        "file_range": form.file_range,
        "array_range": form.array_range,
    }


def export_input(
    images: _One | Iterable[_One] | NDArray[Any], description: str | Mapping[str, Any]
) -> NDArray[np.float32]:
    """Return images as an exported model takes them, read exactly as ``predict`` reads them.

    Args:
        images: A path, a file's bytes or a PIL image, a list of those, or a batch in an array.
        description: The export's ``input`` metadata.

    >>> from PIL import Image
    >>> export_input(Image.new("RGBA", (9, 9)), '{"shape": ["batch", 1, 1, 2], "scale": "0 to 1"}').tolist()
    [[[[1.0, 1.0]]]]
    """
    try:
        fields = json.loads(description) if isinstance(description, str) else description
        _, channels, height, width = fields["shape"]
        white = fields.get("white", 255.0 if fields["scale"] == "0 to 1" else None)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError("The description must be the export's metadata that is called 'input'.") from error
    form = PixelFormat(height, width, channels, white, fields.get("file_range"), fields.get("array_range"))
    if isinstance(images, np.ndarray):
        pixels = to_pixels(images, form)
    else:
        items = [images] if isinstance(images, str | PathLike | bytes | Image.Image) else list(images)
        if not items or not all(isinstance(item, str | PathLike | bytes | Image.Image) for item in items):
            raise InputError(
                "Give one or more paths, files' bytes or PIL images, or a batch in a NumPy array."
            )
        pixels = to_pixels(
            [i if isinstance(i, bytes | Image.Image) else Path(i).expanduser() for i in items], form
        )
    return (pixels.movedim(3, 1).float() / (255 if white else 1)).contiguous().numpy()
