"""One forward pass that brings each layer's output to unit variance on its way."""

from collections.abc import Collection
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from orthokit._core.isolation import BatchNorm, hooked
from orthokit.init._transaction import is_trainable
from orthokit.operators import Layer


def standardise(model: nn.Module, inputs: Tensor, layers: Collection[Layer], *, centre: bool) -> None:
    """Scale the layers, in forward order, and set the statistics of every trainable batch norm.

    A layer is linear, so its corrected output follows from the one just computed: no second pass is needed.
    """
    waiting = set(layers)

    def rescale(layer: Layer, _: object, output: Tensor) -> Tensor:
        if layer not in waiting:
            return output
        waiting.remove(layer)
        values = output if isinstance(layer, nn.Linear) else output.movedim(1, -1)
        bias = torch.zeros(()) if layer.bias is None else layer.bias.clone()
        variances, means = torch.var_mean(values.float().reshape(-1, values.shape[-1]), 0, correction=0)
        means = means - bias
        shifts = centre and layer.bias is not None and layer.bias.requires_grad
        variance = variances.mean() + (0 if shifts else means.var(correction=0))
        # A layer that was zeroed on purpose, or that sees no signal, keeps its weights.
        if not variance > 1e-10 * means.square().mean():
            return output
        scale = variance.rsqrt()
        layer.weight.mul_(scale)
        if shifts and layer.bias is not None:
            layer.bias.copy_(-means * scale)
        values = (values - bias).mul_(scale).add_(0 if layer.bias is None else layer.bias)
        return values if isinstance(layer, nn.Linear) else values.movedim(-1, 1)

    with hooked(layers, rescale), ExitStack() as undo:
        for norm in model.modules():
            if isinstance(norm, BatchNorm) and is_trainable(norm):
                undo.callback(vars(norm).update, momentum=norm.momentum, training=norm.training)
                norm.momentum, norm.training = 1.0, True
        model(inputs)
