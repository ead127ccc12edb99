"""How the certified network is trained: its default settings, its optimiser and the last step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from orthokit.constraints import OrthogonalConstraint
from orthokit.optim import Muon

_LR, _MOMENTUM, _ADAM_MULTIPLIER = 0.08, 0.7, 0.125
_FINISHING_STEPS = 8


def certified_defaults(
    input_shape: tuple[int, int, int], train_size: int, epochs: int | None, *, on_gpu: bool
) -> dict[str, Any]:
    """Return the default of each option that the recipe decides, for a run of this many epochs."""
    if epochs is None:
        epochs = min(200, max(10, round(2200 / math.sqrt(train_size)))) * (4 if on_gpu else 1)
    return {
        "epochs": epochs,
        "width": 1.0,
        "batch_size": 256 if train_size >= 5000 else 64,
        "rate": _LR,
        "momentum": _MOMENTUM,
        "shift": 0,
    }


def certified_optimizer(
    model: nn.Module, lr: float | Tensor, momentum: float, *, use_bfloat16: bool | None = None
) -> Muon:
    """Return Muon with the constraint attached. ``lr`` is the spectral norm of an update."""
    matrices = [layer.weight for layer in _body(model)]
    groups: list[dict[str, Any]] = [
        {
            "params": [weight for weight in matrices if max(weight.shape) == size],
            "lr_multiplier": 5 / size**0.5,
        }
        for size in sorted({max(weight.shape) for weight in matrices})  # Undoes Muon's scaling by size.
    ]
    held = set(matrices)
    others = [parameter for parameter in model.parameters() if parameter not in held]
    groups.append({"params": others, "use_muon": False, "lr_multiplier": _ADAM_MULTIPLIER})
    optimizer = Muon(groups, lr, momentum=momentum, weight_decay=0, use_bfloat16=use_bfloat16)
    constraint = OrthogonalConstraint(_body(model), "all")
    optimizer.register_step_pre_hook(lambda *_: _project_gradients(matrices, bool(use_bfloat16)))
    optimizer.register_step_post_hook(lambda *_: constraint.step())
    return optimizer


def finish_certified_(model: nn.Module) -> None:
    """Make each layer orthogonal to within rounding, so that the network's bound is 1."""
    OrthogonalConstraint(_body(model), "all", steps=_FINISHING_STEPS).step()


def _body(model: nn.Module) -> nn.ModuleList:
    return nn.ModuleList([layer for layer in model.modules() if isinstance(layer, nn.Linear)][:-1])


@torch.no_grad()
def _project_gradients(matrices: list[Any], use_bfloat16: bool) -> None:
    """Drop the part of each gradient that would only stretch its matrix, lest Muon spend its update on it."""
    for matrix in matrices:
        if matrix.grad is not None:
            weight, gradient = (
                part.T if len(part) > part.shape[1] else part for part in (matrix, matrix.grad)
            )
            weight = weight.bfloat16() if use_bfloat16 else weight
            product = gradient.to(weight.dtype) @ weight.T
            gradient.sub_((product + product.T) @ weight, alpha=0.5)
