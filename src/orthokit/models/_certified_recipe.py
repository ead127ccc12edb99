"""How the certified network is trained: its default settings, its optimiser and the last step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from orthokit.constraints import OrthogonalConstraint
from orthokit.optim import Muon

_LR, _STEPS_AT_FULL_LR, _MOMENTUM = 0.12, 300, 0.6
_WIDER_FROM = 2_000_000  # Images seen in the whole run.
_HEAD_MULTIPLIER, _BIAS_MULTIPLIER = 0.035, 0.07
_FINISHING_STEPS = 8


def certified_defaults(
    input_shape: tuple[int, int, int], train_size: int, epochs: int | None, *, on_gpu: bool
) -> dict[str, Any]:
    """Return the default of each option that the recipe decides, for a run of this many epochs."""
    if epochs is None:
        epochs = min(60, max(5, round(4500 / math.sqrt(train_size)))) * (4 if on_gpu else 1)
    batch_size = 512 if train_size >= 20_000 else 256 if train_size >= 4000 else 64
    seen, (channels, *size) = epochs * train_size, input_shape
    # Only a long run has time to overfit, and grey sets are mostly centred.
    shifts = channels > 1 and min(size) >= 16 and epochs >= 10
    return {
        "epochs": epochs,
        "width": 1.5 if seen >= _WIDER_FROM else 1.0,
        "batch_size": batch_size,
        # The weights cannot grow to damp their own updates, so more steps need shorter ones.
        "rate": round(_LR / max(1, seen / batch_size / _STEPS_AT_FULL_LR) ** 0.35, 3),
        "momentum": _MOMENTUM,
        "shift": (1 if epochs < 30 else 2) if shifts else 0,
    }


def certified_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Return Muon's groups, in which ``lr`` is the spectral norm of a matrix's update, whatever its size."""
    *matrices, head = (layer.weight for layer in model.modules() if isinstance(layer, nn.Linear))
    biases = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    return [
        *({"params": [matrix], "lr_multiplier": 5 / max(matrix.shape) ** 0.5} for matrix in matrices),
        {"params": [head], "use_muon": False, "lr_multiplier": _HEAD_MULTIPLIER},
        {"params": biases, "use_muon": False, "lr_multiplier": _BIAS_MULTIPLIER},
    ]


def certified_optimizer(
    model: nn.Module, lr: float | Tensor, momentum: float, *, use_bfloat16: bool = False
) -> Muon:
    """Return Muon, with hooks that hold every layer but the head orthogonal."""
    optimizer = Muon(
        certified_groups(model), lr, momentum=momentum, weight_decay=0, ns_steps=5, use_bfloat16=use_bfloat16
    )
    body = _body(model)
    constraint = OrthogonalConstraint(body, "all")
    optimizer.register_step_pre_hook(lambda *_: _project_gradients(list(body.parameters()), use_bfloat16))
    # Muon's updates have a known norm, so the guard that attach adds would only cost time.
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
