"""The optimiser and its learning-rate schedule."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orthokit.heads import CodeHead
from orthokit.operators import named_layers
from orthokit.training._plan import Recipe

_WARM_UP = 0.15


def make_optimizer(model: nn.Module, recipe: Recipe) -> Optimizer:
    """Return the recipe's optimiser. Biases and normalisation weights do not decay."""
    layers = list(named_layers(model).values())
    heads = [module for module in model.modules() if isinstance(module, CodeHead)]
    ends = {parameter for module in (layers[0], layers[-1], *heads) for parameter in module.parameters()}
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in matrices if parameter not in ends]},
        # Muon is meant for hidden layers, and gives the others to AdamW.
        {"params": [parameter for parameter in matrices if parameter in ends], "use_fallback": True},
        {
            "params": [parameter for parameter in model.parameters() if parameter.ndim <= 1],
            "weight_decay": 0.0,
        },
    ]
    rate, decay = recipe.rate, recipe.weight_decay
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, rate, momentum=0.9, nesterov=True, weight_decay=decay, fused=True)
    if recipe.optimizer == "adam":
        return torch.optim.AdamW(groups, rate, weight_decay=decay, fused=True)
    from timm.optim.muon import Muon

    return Muon(groups, rate, weight_decay=decay, momentum=0.8, nesterov=True)


def rate_share(step: int, steps: int) -> float:
    """Return the share of the peak rate at a step: a short linear rise, then a linear fall to zero."""
    done = (step + 0.5) / steps
    return min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
