"""The activation that keeps a gradient's length."""

from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError


class MaxMin(nn.Module):
    """Sorts pairs of channels: the halves ``a, b`` along ``dim`` become ``max(a, b), min(a, b)``.

    Its Jacobian is a permutation. ReLU has the same Lipschitz constant of 1, but discards part of the
    gradient at each layer, which orthogonal layers cannot make up for.

    >>> MaxMin()(torch.tensor([[1.0, 4, 3, 2]])).tolist()
    [[3.0, 4.0, 1.0, 2.0]]

    Anil, Lucas and Grosse, "Sorting out Lipschitz function approximation", 2019.
    """

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[self.dim] % 2:
            raise InputError(
                f"MaxMin sorts pairs, but dim {self.dim} of {list(inputs.shape)} is odd. "
                "Give the layer before it an even number of outputs."
            )
        if self.training and inputs.requires_grad and not torch.compiler.is_compiling():
            return _QuickMaxMin.apply(inputs, self.dim)
        first, second = inputs.chunk(2, self.dim)
        return torch.cat([torch.maximum(first, second), torch.minimum(first, second)], self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class _QuickMaxMin(torch.autograd.Function):
    """The gradients of ``maximum`` and ``minimum`` go through masks, which are slow on a CPU."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, dim: int) -> Tensor:
        outputs = torch.empty_like(inputs)
        (first, second), (larger, smaller) = inputs.chunk(2, dim), outputs.chunk(2, dim)
        torch.maximum(first, second, out=larger)
        torch.minimum(first, second, out=smaller)
        context.dim = dim
        context.save_for_backward(second - first)
        return outputs

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None]:
        larger, smaller = gradients.chunk(2, context.dim)
        # Their difference where the pair was swapped, and zero elsewhere.
        exchanged = torch.ops.aten.threshold_backward(smaller - larger, *context.saved_tensors, 0)
        result = gradients.clone()
        result.narrow(context.dim, 0, larger.shape[context.dim]).add_(exchanged)
        result.narrow(context.dim, -larger.shape[context.dim], larger.shape[context.dim]).sub_(exchanged)
        return result, None
