"""Muon: momentum whose update is orthogonalised."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32, has_fast_bfloat16
from orthokit._core.isolation import no_autocast
from orthokit.optim._groups import mixes_channels, parameter_groups

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_CPU_BATCH, _GPU_BATCH = 2**22, 2**26  # Weights that share their products. A CPU wants them in its cache.


class Muon(Optimizer):
    """Nesterov Muon for hidden matrices and kernels, and AdamW for all other parameters.

    Muon's update is scaled by ``0.2 * sqrt(max(rows, columns))``, so that ``lr`` and ``weight_decay``
    mean what they do in AdamW. A kernel counts as a matrix with a row for each output channel.

    Args:
        params: A model, whose stem, embeddings and heads then go to AdamW at a lower rate, and whose biases
            and norms do not decay. Or parameters or groups, of which every matrix and kernel goes to Muon.
            A group may set ``use_muon=False``, and an ``lr_multiplier``, which schedulers leave alone.
        ns_steps: Newton-Schulz iterations.
        adamw_betas, eps: AdamW's.
        use_bfloat16: Whether the iterations run in bfloat16. By default they do where the hardware has it.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> [[list(p.shape) for p in group["params"]] for group in Muon(model).param_groups if group["use_muon"]]
    [[[8, 8]]]

    Jordan and others, "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float | Tensor = 0.01,
        *,
        momentum: float = 0.75,
        weight_decay: float = 0.1,
        ns_steps: int = 3,
        adamw_betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        use_bfloat16: bool | None = None,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and eps >= 0 and ns_steps >= 1):
            raise InputError("lr, weight_decay and eps cannot be negative, and ns_steps is at least 1.")
        if not all(0 <= value < 1 for value in (momentum, *adamw_betas)):
            raise InputError(f"momentum and adamw_betas lie in [0, 1), unlike {momentum} and {adamw_betas}.")
        defaults: dict[str, Any] = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "ns_steps": ns_steps,
        }
        defaults |= {"adamw_betas": adamw_betas, "eps": eps, "use_bfloat16": use_bfloat16}
        # load_state_dict keeps AdamW's step count on the device only in a group that is marked as fused.
        defaults |= {"use_muon": True, "lr_multiplier": 1.0, "fused": True}
        if isinstance(params, nn.Module):
            params = [group for group in parameter_groups(params, weight_decay) if group["params"]]
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch's wrapper keeps the compiler out by importing it, which takes longer than a small run.
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss if there is one."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        for group in self.param_groups:
            batches = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if weight.grad.is_sparse or weight.is_complex():
                    raise InputError("Muon takes neither sparse gradients nor complex parameters.")
                shape = weight.shape if group["use_muon"] and mixes_channels(weight) else None
                batches[shape, weight.device, weight.dtype].append(weight)
            lr = group["lr"] * group["lr_multiplier"]
            for (shape, device, _), weights in batches.items():
                if shape is None:
                    self._adamw(weights, group, lr)
                    continue
                size = max(1, (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH) // shape.numel())
                for start in range(0, len(weights), size):
                    with no_autocast(device):
                        self._muon(weights[start : start + size], group, lr)
        return loss

    def _muon(self, weights: list[Any], group: dict[str, Any], lr: Any) -> None:
        first, momentum = weights[0], group["momentum"]
        # The order of columns does not matter, so a kernel is read as it lies in memory.
        axis = -1 if first.stride(1) == 1 else 1
        fast = has_fast_bfloat16(first.device) if group["use_bfloat16"] is None else group["use_bfloat16"]
        dtype = torch.bfloat16 if fast and first.dtype != torch.float64 else at_least_float32(first.dtype)
        stack = first.new_empty(len(weights), *first.movedim(1, axis).shape, dtype=dtype)
        nesterov = torch.empty_like(first)
        for weight, place in zip(weights, stack, strict=True):
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
            place.movedim(axis, 1).copy_(
                torch.lerp(weight.grad, state["momentum_buffer"], momentum, out=nesterov)
            )
        updates = orthogonalised(stack.flatten(2), group["ns_steps"])
        step = lr * (-0.2 * max(updates.shape[1:]) ** 0.5)
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        for weight, update in zip(
            weights, updates.reshape(stack.shape).movedim(axis % first.ndim + 1, 2), strict=True
        ):
            if isinstance(step, Tensor):
                weight.addcmul_(update, step)
            else:
                weight.add_(update, alpha=step)

    def _adamw(self, weights: list[Any], group: dict[str, Any], lr: Any) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        means, squares, steps = (
            [self.state[w][key] for w in weights] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        # The fused kernel reads a gradient as if it were laid out like its weight.
        grads = [
            w.grad if w.grad.stride() == w.stride() else torch.empty_like(w).copy_(w.grad) for w in weights
        ]
        settings = dict(zip(("beta1", "beta2"), group["adamw_betas"], strict=True))
        settings |= {"lr": lr, "weight_decay": group["weight_decay"], "eps": group["eps"]}
        adamw(
            weights, grads, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **settings
        )


def orthogonalised(x: Tensor, steps: int) -> Tensor:
    """Return a batch of matrices with the same singular vectors, and singular values far more alike.

    Each Newton-Schulz step multiplies the matrix ``X`` by ``a + b·G + c·G²``, with ``G = X·Xᵀ``. Several
    steps on a long matrix are taken on its small ``G`` alone. Rounding grows meanwhile, so two or three only.
    """
    tall, (short, long) = x.shape[1] > x.shape[2], sorted(x.shape[1:])
    a, b, c = _NEWTON_SCHULZ
    left, scale = steps, None
    while left:
        run = 1 if long <= 1.5 * short else left if left <= 3 else 2
        gram, product = x.mT @ x if tall else x @ x.mT, None
        if left == steps:  # Dividing X by its norm costs less through G.
            scale = gram.diagonal(dim1=1, dim2=2).sum(1, dtype=at_least_float32(x.dtype)).clamp_min(1e-24)
            scale = scale.rsqrt().to(x.dtype)[:, None, None]
            gram = gram.mul_(scale).mul_(scale)
        for more in reversed(range(run)):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            gram = factor @ gram @ factor if more else gram
        assert product is not None
        product = product * scale if left == steps else product  # type: ignore[operator]
        x, left = x @ product.mT if tall else product @ x, left - run
    return x
