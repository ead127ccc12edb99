"""An exactly orthogonal kernel near a given one, as a product of simple orthogonal factors.

The kernel is ``Q·S₁·…·Sₘ``. ``Q`` is an orthogonal matrix on one tap of each phase. ``S = (I − P) + P·z``
delays the input channels in the range of the projection ``P`` by one position, and so widens the kernel by
one. The inner product with the target is linear in each factor, so each in turn has a best value in closed
form. This is the family of Li and others, "Preventing Gradient Attenuation in Lipschitz Constrained
Convolutional Networks", NeurIPS 2019.
"""

import torch
from torch import Tensor

from orthokit._core.hardware import at_least_float32, to_float64
from orthokit.operators import Geometry

_MOST_SWEEPS, _LEAST_GAIN = 30, 0.005


def fit_factors(weight: Tensor, geometry: Geometry) -> Tensor:
    """Return an orthogonal weight in float64. For a matrix, or a kernel of one tap, it is the nearest."""
    # The shape is (groups, outputs, *kernel, inputs).
    exact = to_float64(weight).unflatten(0, geometry[:2]).movedim(2, -1).contiguous()
    exact = exact / exact.abs().max().clamp(min=torch.finfo(exact.dtype).tiny)
    delays = [size - phases for size, phases in zip(geometry.kernel, geometry.phases, strict=True)]
    dims = [
        dim for turn in range(max(delays, default=0)) for dim, count in enumerate(delays, 2) if turn < count
    ]
    target = exact.to(at_least_float32(weight.dtype))
    # Halfway between every choice, so that the first sweep starts from the target's mean tap.
    projections = [torch.eye(geometry.inputs).to(target) / 2 for _ in dims]
    agreement = 0.0
    for _ in range(_MOST_SWEEPS if dims else 0):
        previous, agreement = agreement, (_sweep(target, dims, projections) * target).sum().item()
        if agreement <= previous * (1 + _LEAST_GAIN):
            break
    kernel = _sweep(exact, dims, [projection.double() for projection in projections])
    return kernel.movedim(-1, 2).flatten(0, 1)


def _sweep(target: Tensor, dims: list[int], projections: list[Tensor]) -> Tensor:
    """Choose each factor with the others fixed, replace the projections, and return the product."""
    peeled = [target]  # With the adjoints of ever more of the last factors applied.
    for dim, projection in zip(reversed(dims), reversed(projections), strict=True):
        early, change = _early_and_change(peeled[-1], dim)
        peeled.append(early + _mixed(change, projection))
    core = peeled.pop()
    left, _, right = torch.linalg.svd(core.flatten(2), full_matrices=False)
    kernel = (left @ right).view(core.shape)
    for index, dim in enumerate(dims):
        gain = kernel.flatten(1, -2).mT @ _early_and_change(peeled.pop(), dim)[1].flatten(1, -2)
        values, vectors = torch.linalg.eigh(gain + gain.mT)
        projections[index] = (vectors * (values > 0)[:, None]) @ vectors.mT
        moved, edge = _mixed(kernel, projections[index]), torch.zeros_like(kernel.narrow(dim, 0, 1))
        kernel = torch.cat([kernel - moved, edge], dim) + torch.cat([edge, moved], dim)
    return kernel


def _early_and_change(kernel: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return kernel.narrow(dim, 0, kernel.shape[dim] - 1), kernel.diff(dim=dim)


def _mixed(kernel: Tensor, projection: Tensor) -> Tensor:
    return (kernel.flatten(1, -2) @ projection).view(kernel.shape)
