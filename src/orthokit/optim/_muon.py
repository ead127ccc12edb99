"""Muon: momentum whose update is orthogonalised. It is Keller Jordan's."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from orthokit._core.hardware import has_fast_bfloat16

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3  # Five train no better.


class Muon(Optimizer):
    """Nesterov Muon for matrices and kernels, scaled so that rates and decays are those of AdamW.

    It is timm's algorithm. Here layers of one shape share their products, the rate is a tensor, and a
    CPU without bfloat16 keeps to float32.
    """

    def __init__(
        self, parameters: Sequence[Tensor], lr: Tensor, weight_decay: float, momentum: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["average"] = torch.zeros_like(weight)
        gradients, averages = [w.grad for w in weights], [self.state[w]["average"] for w in weights]
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, averages, group["momentum"])
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        alike = defaultdict(list)
        for weight in weights:
            alike[weight.shape].append(weight)
        for same in alike.values():
            # The order of columns does not matter, and this one is free for a channels-last kernel.
            stack = torch.stack([weight.grad.movedim(1, -1) for weight in same])
            updates = orthogonalised(stack.flatten(2))
            scale = -0.2 * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(same, updates.reshape(stack.shape), strict=True):
                weight.addcmul_(update.movedim(-1, 1), group["lr"], value=scale)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return a batch of matrices with the same singular vectors, and singular values far more alike."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x.bfloat16() if has_fast_bfloat16(x.device) and x.dtype == torch.float32 else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
