"""``model.safetensors``: the weights, and in its metadata all else that prediction needs."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import seeded
from orthokit.config.run_config import ModelSpec
from orthokit.data import PixelFormat
from orthokit.models import Architecture, build

FORMAT_VERSION = 2


def model_bytes(model: nn.Module, spec: ModelSpec, options: dict[str, Any]) -> bytes:
    """Return the contents of a model file."""
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": spec.classes,
        "architecture": dataclasses.asdict(spec.architecture),
        "preprocessing": dataclasses.asdict(spec.pixels)
        | {"mean": spec.mean, "std": spec.std, "views": spec.views},
        "temperature": spec.temperature,
        "options": options,
    }
    # Copies, because safetensors takes neither shared nor channels-last tensors.
    tensors = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in model.state_dict().items()
    }
    return save(tensors, {key: json.dumps(value) for key, value in metadata.items()})


def read_model(path: Path) -> tuple[nn.Module, ModelSpec, dict[str, Any]]:
    """Return the model in a file, its spec, and the options that trained it."""
    try:
        with safe_open(path, "pt") as file:
            metadata = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {metadata['format_version']}, and this orthokit reads up to "
                f"{FORMAT_VERSION}. Upgrade orthokit."
            )
        preprocessing = metadata["preprocessing"]
        if metadata["format_version"] == 1:
            preprocessing["views"] = metadata["architecture"]["stages"] = metadata["temperature"] = 1
        mean, std, views = map(preprocessing.pop, ("mean", "std", "views"))
        architecture, pixels = Architecture(**metadata["architecture"]), PixelFormat(**preprocessing)
        spec = ModelSpec(metadata["classes"], architecture, pixels, mean, std, views, metadata["temperature"])
        if len(spec.classes) != architecture.classes or not all(t.isfinite().all() for t in tensors.values()):
            raise RuntimeError("The class names do not fit the model, or a weight is not finite.")
        with seeded(0, torch.device("cpu")):
            model = build(architecture)
        # Refill the model's own dictionary: it carries layer versions, without which MNASNet will not load.
        state = model.state_dict()
        state.clear()
        state.update(tensors)
        model.load_state_dict(state)
        return model.eval(), spec, metadata["options"]
    except (
        SafetensorError,
        json.JSONDecodeError,
        KeyError,
        TypeError,
        AttributeError,
        RuntimeError,
    ) as error:
        raise InputError(
            f"{path} is damaged, or is not an orthokit model. Copy or train it again."
        ) from error
