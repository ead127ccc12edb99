"""A run's optimiser and its learning-rate schedule."""

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from orthokit.config.run_config import RunConfig
from orthokit.models import certified_optimizer
from orthokit.optim import Muon, parameter_groups

_STEP_DOWNS = (0.3, 0.6, 0.8)


def make_optimizer(model: nn.Module, config: RunConfig, lr: Tensor, example: Tensor) -> Optimizer:
    """Return the optimiser. ``lr`` is a tensor, so that a CUDA graph can follow the schedule."""
    decay, momentum = config.weight_decay, config.momentum
    use_bfloat16 = config.precision == "bfloat16"
    if config.spec.certify is not None:
        return certified_optimizer(model, lr, momentum, use_bfloat16=use_bfloat16)
    stem, heads, vectors, hidden = parameter_groups(model, decay, example)
    if config.optimizer == "muon":
        groups = [stem, heads, vectors, hidden]
        return Muon(groups, lr, momentum=momentum, weight_decay=decay, use_bfloat16=use_bfloat16)
    in_body = {*stem["params"], *hidden["params"]}
    groups = [
        {"params": [parameter for parameter in model.parameters() if parameter in in_body] + heads["params"]},
        {"params": vectors["params"], "weight_decay": 0.0},
    ]
    if config.optimizer == "sgd":
        return SGD(groups, lr, momentum, weight_decay=decay, nesterov=momentum > 0, fused=True)
    return AdamW(groups, lr, (momentum, 0.999), weight_decay=decay, fused=True, capturable=lr.is_cuda)


def lr_scale(config: RunConfig, done: Tensor) -> Tensor:
    """Return the fraction of the peak learning rate, once this fraction of the run is done."""
    if config.schedule == "linear":
        rise = 0.05 if config.optimizer == "muon" else 0.15
        return torch.minimum(done / rise, (1 - done) / (1 - rise))
    if config.schedule == "steps":
        return 0.2 ** sum((done > point for point in _STEP_DOWNS), torch.zeros_like(done))
    return torch.ones_like(done)
