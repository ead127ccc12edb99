"""How alike a layer's channels are in what they respond to, by guided backpropagation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.overrides import TorchFunctionMode

from orthokit._core.isolation import device_of, observing, run_until
from orthokit.operators import check_weights

_RECTIFIERS = {"relu", "relu6", "leaky_relu", "hardtanh", "gelu", "silu", "mish", "elu", "hardswish"}


def channel_correlations(
    model: nn.Module, layer: nn.Module | str, inputs: Tensor, *, channels: int = 64
) -> Tensor:
    """Return the correlation between each two channels' guided-backpropagation maps, averaged over inputs.

    A channel's map is the gradient, with respect to the input, of its mean output, with negative gradients
    stopped at every rectifier. Of a wide layer, ``channels`` evenly spaced ones are taken. The OCNN paper
    reads high correlations as redundant filters.

    >>> layer = nn.Conv1d(2, 3, 1)
    >>> layer.weight.data = torch.tensor([[[1.0], [0]], [[2], [0]], [[0], [1]]])
    >>> channel_correlations(layer, layer, torch.ones(1, 2, 5))[0].round().tolist()
    [1.0, 1.0, -1.0]
    """
    check_weights(model)
    with observing(model), torch.enable_grad():
        inputs = inputs.to(device_of(model)).clone().requires_grad_()
        with _Guided():
            outputs = run_until(layer, model, inputs.clone())[1]
        means = outputs.reshape(*outputs.shape[:2], -1).mean(2).sum(0)
        chosen = torch.linspace(0, len(means) - 1, min(channels, len(means))).round().long()
        maps = torch.stack([torch.autograd.grad(means[c], inputs, retain_graph=True)[0] for c in chosen], 1)
    maps = maps.flatten(2).float()
    maps = normalize(maps - maps.mean(2, keepdim=True), dim=2, eps=1e-30)
    return (maps @ maps.mT).mean(0).cpu()


def mean_off_diagonal(correlations: Tensor) -> float:
    """Return the mean absolute value of a square matrix, without its diagonal."""
    return correlations[~torch.eye(len(correlations), dtype=torch.bool)].abs().mean().item()


class _Guided(TorchFunctionMode):
    """Let only positive gradients into a rectifier, whether it is a module or a function."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").rstrip("_") in _RECTIFIERS and result.requires_grad:
            result.register_hook(lambda gradient: gradient.clamp_min(0))
        return result
