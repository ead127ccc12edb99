"""Batched matrix products, sent to the quickest of torch's CPU libraries."""

import torch
from torch import Tensor

# torch.bmm gives float32 to MKL, which runs at half of oneDNN's speed on AMD's AVX-512 cores.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this many multiply-adds, a call for each matrix costs more than oneDNN saves.
_ONEDNN_FROM = 2**22


def multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool = False) -> None:
    """Write the batched product ``left @ right`` to ``out``, or add it to ``out``."""
    _, rows, inner = left.shape
    if inner == 1:
        out.addcmul_(left, right) if add else torch.mul(left, right, out=out)
    elif rows * inner * right.shape[2] >= _ONEDNN_FROM and _onednn_takes(left):
        for first, second, result in zip(left, right, out, strict=True):
            product = torch.ops.mkldnn._linear_pointwise(first, second.T, None, "none", [], "")
            result.add_(product) if add else result.copy_(product)
    elif add:
        out.baddbmm_(left, right)
    else:
        torch.bmm(left, right, out=out)


def _onednn_takes(tensor: Tensor) -> bool:
    usable = _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)
    return usable and tensor.is_cpu and tensor.dtype == torch.float32
