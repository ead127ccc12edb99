"""Batched matrix products, sent to the quickest of torch's CPU libraries."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d

from orthokit._core.hardware import at_least_float32, prefers_onednn

# Below this many multiply-adds, a call for each matrix costs more than oneDNN saves.
_ONEDNN_FROM = 2**22


def multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool = False) -> None:
    """Write the batched product ``left @ right`` to ``out``, or add it to ``out``."""
    _, rows, inner = left.shape
    if not out.is_contiguous() and out.mT.is_contiguous():
        multiply(right.mT, left.mT, out.mT, add=add)
    elif inner == 1:
        out.addcmul_(left, right) if add else torch.mul(left, right, out=out)
    elif rows * inner * right.shape[2] >= _ONEDNN_FROM and prefers_onednn(left[0]):
        for first, second, result in zip(left, right, out, strict=True):
            product = _as_convolution(first, second)
            result.add_(product) if add else result.copy_(product)
    elif add:
        out.baddbmm_(left, right)
    else:
        torch.bmm(left, right, out=out)


def squared_norms(matrices: Tensor) -> Tensor:
    """Return the squared Frobenius norm of each matrix, in at least float32."""
    # Row by row, because one long float32 norm loses digits on the CPU.
    return (
        torch.linalg.vector_norm(matrices, dim=-1, dtype=at_least_float32(matrices.dtype)).square_().sum(-1)
    )


def _as_convolution(left: Tensor, right: Tensor) -> Tensor:
    """Multiply as a 1×1 convolution, torch's public way to oneDNN. Dilation keeps it there on one thread."""
    image = left.contiguous()[None, None].permute(0, 3, 1, 2)
    # Each of the two reads its weight, as it lies in memory, without a transposing copy.
    convolve, weight = (conv_transpose2d, right) if right.is_contiguous() else (conv2d, right.T)
    return convolve(image, weight[..., None, None], dilation=2)[0, :, 0].T
