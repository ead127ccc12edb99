"""Batch norm without its scale."""

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError


class BatchCentre(nn.Module):
    """Subtracts each channel's mean and adds a learned bias, so in evaluation it only translates.

    The mean is the batch's in training, and a running mean in evaluation. Unlike batch norm it divides
    by nothing, so its Lipschitz constant is 1. Before :class:`MaxMin` it keeps both orders of a pair in use.

    Args:
        num_features: The size of the input along ``dim``.
        dim: The axis of the channels.
        momentum: The weight of each batch in the running mean.

    >>> BatchCentre(2)(torch.tensor([[1.0, 10], [3, 30]])).tolist()
    [[-1.0, -10.0], [1.0, 10.0]]
    """

    running_mean: Tensor

    def __init__(self, num_features: int, dim: int = 1, momentum: float = 0.1) -> None:
        super().__init__()
        self.dim, self.momentum = dim, momentum
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))

    def forward(self, inputs: Tensor) -> Tensor:
        values, mean = inputs.movedim(self.dim, -1), self.running_mean
        if values.ndim < 2 or values.shape[-1] != len(mean):
            raise InputError(
                f"Expected a batch with {len(mean)} channels in dim {self.dim}, not {list(inputs.shape)}."
            )
        if self.training and values.numel():
            others = tuple(range(values.ndim - 1))
            # A sum is several times as quick as a mean in bfloat16, but would overflow in float16.
            total = values.sum(others, dtype=torch.float32 if values.dtype == torch.float16 else None)
            mean = total.to(mean.dtype) / (values.numel() // len(mean))
            self.running_mean.lerp_(mean.detach(), self.momentum)
        return (values + (self.bias - mean).to(values.dtype)).movedim(-1, self.dim)

    def extra_repr(self) -> str:
        return f"{len(self.bias)}, dim={self.dim}, momentum={self.momentum}"
