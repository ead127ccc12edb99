"""The description of an exported model's input."""

import json
from collections.abc import Mapping
from typing import Any

from orthokit._core.errors import InputError
from orthokit.data.images._format import PixelFormat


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


def described_format(description: str | Mapping[str, Any]) -> PixelFormat:
    """Return the format that :func:`input_description` described, in this version or in 0.2."""
    try:
        fields = json.loads(description) if isinstance(description, str) else description
        _, channels, height, width = fields["shape"]
        white = fields.get("white", 255.0 if fields["scale"] == "0 to 1" else None)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError("The description must be the export's metadata that is called 'input'.") from error
    return PixelFormat(height, width, channels, white, fields.get("file_range"), fields.get("array_range"))
