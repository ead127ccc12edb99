"""The optimisers and their learning-rate schedule."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from orthokit.config.run_config import RunConfig
from orthokit.heads import CodeHead, OSLHead
from orthokit.operators import named_layers
from orthokit.optim import Muon

# At Muon's high rates, AdamW would soon undo the whitened stem and the fitted head.
_ENDS_RATE_SHARE, _MOST_HEAD_SHARE = 0.15, 2.0
_STEP_DOWNS = (0.3, 0.6, 0.8)


def make_optimizers(model: nn.Module, config: RunConfig, classes: int) -> list[Optimizer]:
    """Return the recipe's optimisers, at their peak rates. Biases and normalisation weights do not decay.

    Each rate is a tensor on the device, so that a CUDA graph can follow the schedule.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    muon, device = config.optimizer == "muon", trained[0].device
    stem, head = _ends(model)
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    # Muon is meant for hidden layers that mix their inputs, and leaves the others to AdamW.
    hidden = [
        weight for weight in matrices if muon and weight not in stem | head and min(weight.shape[:2]) > 1
    ]
    others = set(matrices) - set(hidden) - head
    # Each class is in fewer batches when there are many, and so needs longer steps.
    head_share = min(_MOST_HEAD_SHARE, _ENDS_RATE_SHARE * max(1, classes / 10) ** 0.5)

    def group(parameters: list[nn.Parameter], share: float, decay: float) -> dict[str, Any]:
        rate = torch.tensor(config.lr * (share if muon else 1), device=device)
        return {"params": parameters, "lr": rate, "weight_decay": decay}

    groups = [
        group([weight for weight in matrices if weight in others], _ENDS_RATE_SHARE, config.weight_decay),
        group(
            [weight for weight in matrices if weight in head],
            head_share,
            config.weight_decay * (_ENDS_RATE_SHARE / head_share if muon else 1),
        ),
        group([parameter for parameter in trained if parameter.ndim <= 1], 1, 0.0),
    ]
    if config.optimizer == "sgd":
        return [SGD(groups, momentum=config.momentum, nesterov=config.momentum > 0, fused=True)]
    betas = (0.9, 0.99) if muon else (config.momentum, 0.999)
    optimizers: list[Optimizer] = [AdamW(groups, betas=betas, fused=True, capturable=device.type == "cuda")]
    if hidden:
        optimizers.append(
            Muon(hidden, torch.tensor(config.lr, device=device), config.weight_decay, config.momentum)
        )
    return optimizers


def lr_scales(config: RunConfig, steps: Tensor, total: int) -> Tensor:
    """Return the share of the peak rate at each of the steps."""
    done = (steps + 0.5) / total
    if config.schedule == "linear":
        rise = 0.05 if config.optimizer == "muon" else 0.15
        return torch.minimum(done / rise, (1 - done) / (1 - rise))
    if config.schedule == "steps":
        return 0.2 ** sum((done > point for point in _STEP_DOWNS), torch.zeros_like(done))
    return torch.ones_like(done)


def _ends(model: nn.Module) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
    """Return the parameters of the first layer, and those of the heads."""
    layers = list(named_layers(model).values())
    heads = [module for module in model.modules() if isinstance(module, CodeHead | OSLHead)] or layers[-1:]
    return set(layers[0].parameters()), {parameter for head in heads for parameter in head.parameters()}
