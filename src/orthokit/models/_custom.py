"""A user's own network: a module, or a function in a file that makes one."""

import copy
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from orthokit._core.errors import InputError
from orthokit.models._zoo import IMAGENET, ZooEntry

CUSTOM = "custom"
"""What a model file calls such a network. The file never names code to run."""
Factory = Callable[[], nn.Module]
_PUBLISHERS = ("timm.", "torchvision.models.", "transformers.")
_SCALE_NOISE, _TRAINED_NORM = 0.03, 1.04  # Some networks start their scales with noise of 0.02.


def names_code(name: Any) -> bool:
    """Return whether a name has the form ``file.py:function``, or lacks only the function."""
    return isinstance(name, str) and (name.endswith(".py") or name.rpartition(":")[0].endswith(".py"))


def load_object(name: str) -> Any:
    """Run the file of ``file.py:name``, and return what it calls by that name."""
    file, _, attribute = name.rpartition(":")
    if name.endswith(".py") or not (path := Path(file).expanduser()).is_file():
        raise InputError(f"{name} must be file.py:function, with a file that exists.")
    sys.path.insert(0, folder := str(path.parent))  # As Python does for a script.
    try:
        namespace = runpy.run_path(str(path))
    finally:
        sys.path.remove(folder)
    if attribute not in namespace:
        raise InputError(f"{file} defines no {attribute!r}.")
    return namespace[attribute]


def model_factory(model: Any) -> Factory:
    """Return a function that makes the network anew. A module is copied, and so never changed."""
    made = load_object(model) if names_code(model) else model

    def make() -> nn.Module:
        module = made() if callable(made) and not isinstance(made, nn.Module) else made
        if not isinstance(module, nn.Module):
            raise InputError(f"{model} must be a module, or make one when called with no arguments.")
        module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
        return copy.deepcopy(module).to("cpu").float()

    return make


def custom_entry(model: nn.Module) -> tuple[ZooEntry, int | None]:
    """Return the input that a network is likely to want, and its channels if it starts with a convolution.

    Only one with parts from timm, torchvision or transformers is known to want a size and a mean.
    """
    config: Any = next(
        (part.pretrained_cfg for part in model.modules() if hasattr(part, "pretrained_cfg")), {}
    )
    published = any(type(part).__module__.startswith(_PUBLISHERS) for part in model.modules())
    mean, std = IMAGENET if published else ((), ())
    side, fixed_side = config.get("input_size", [224])[-1], config.get("fixed_input_size", False)
    entry = ZooEntry(side, fixed_side, config.get("mean", mean), config.get("std", std), _is_trained(model))
    stem = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    return entry, stem.in_channels if stem is not None and stem.in_channels in (1, 3) else None


@torch.no_grad()
def _is_trained(model: nn.Module) -> bool:
    """A fresh norm layer's scale is constant. A fresh matrix's norm is that of noise: ``σ·(√m + √n)``."""
    ratios = []
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or is_lazy(weight) or (weight == weight.flatten()[:1]).all():
            continue
        if "Norm" in type(module).__name__:
            if weight.std() > _SCALE_NOISE:
                return True
        elif weight.ndim > 1 and min((matrix := weight.flatten(1)[:128, :1024]).shape) >= 8:
            noise = matrix.square().mean().sqrt() * sum(side**0.5 for side in matrix.shape)
            ratios.append(torch.linalg.matrix_norm(matrix, 2) / noise)
    return bool(ratios) and bool(torch.stack(ratios).median() > _TRAINED_NORM)
