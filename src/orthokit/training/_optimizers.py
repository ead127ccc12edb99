"""The optimisers and their learning-rate schedule."""

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from orthokit.heads import CodeHead
from orthokit.operators import named_layers
from orthokit.training._muon import Muon
from orthokit.training._recipe import Recipe

# At Muon's high rates, AdamW would soon undo the whitened stem and the fitted head.
_ENDS_RATE_SHARE = 0.15
_STEP_DOWNS = (0.3, 0.6, 0.8)


def make_optimizers(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Return the recipe's optimisers, at their peak rates. Biases and normalisation weights do not decay.

    Each rate is a tensor on the device, so that a CUDA graph can follow the schedule.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    muon, device = recipe.optimizer == "muon", trained[0].device
    hidden = _hidden_matrices(model) if muon else set()

    def rate(share: float = 1) -> Tensor:
        return torch.tensor(share * recipe.rate, device=device)

    groups = [
        {
            "params": [parameter for parameter in trained if parameter.ndim > 1 and parameter not in hidden],
            "lr": rate(_ENDS_RATE_SHARE if muon else 1),
            "weight_decay": recipe.weight_decay,
        },
        {
            "params": [parameter for parameter in trained if parameter.ndim <= 1],
            "lr": rate(),
            "weight_decay": 0.0,
        },
    ]
    if recipe.optimizer == "sgd":
        return [SGD(groups, momentum=recipe.momentum, nesterov=recipe.momentum > 0, fused=True)]
    betas = (0.9, 0.99) if muon else (recipe.momentum, 0.999)
    optimizers: list[Optimizer] = [AdamW(groups, betas=betas, fused=True, capturable=device.type == "cuda")]
    if matrices := [parameter for parameter in trained if parameter in hidden]:
        optimizers.append(Muon(matrices, rate(), recipe.weight_decay, recipe.momentum))
    return optimizers


def rate_shares(recipe: Recipe, steps: Tensor, total: int) -> Tensor:
    """Return the share of the peak rate at each of the steps."""
    done = (steps + 0.5) / total
    if recipe.schedule == "linear":
        rise = 0.05 if recipe.optimizer == "muon" else 0.15
        return torch.minimum(done / rise, (1 - done) / (1 - rise))
    if recipe.schedule == "steps":
        return 0.2 ** sum((done > point for point in _STEP_DOWNS), torch.zeros_like(done))
    return torch.ones_like(done)


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Muon is meant for hidden layers that mix their inputs, and leaves the others to AdamW."""
    layers = list(named_layers(model).values())
    heads = [module for module in model.modules() if isinstance(module, CodeHead)]
    ends = {parameter for module in (layers[0], layers[-1], *heads) for parameter in module.parameters()}
    return {weight for weight in model.parameters() if weight.ndim > 1 and min(weight.shape[:2]) > 1} - ends
