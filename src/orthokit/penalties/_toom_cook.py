"""The orthogonality error of short kernels in fewer products, from real points in place of frequencies.

On each axis a kernel of ``n`` taps is the polynomial ``K(x, y) = Σ wⱼ·xʲ·yⁿ⁻¹⁻ʲ``, and the coefficients of
``K(x, y)·K(y, x)ᵀ`` are its autocorrelation. Values at ``2n − 1`` points determine those, as in Toom and
Cook's multiplication. The product at ``(y, x)`` is the transpose of that at ``(x, y)``, so with points in
mirrored pairs a 3×3 kernel takes 13 products and its gradient 25, where the Fourier form takes 62 in all.
Each phase of a stride has its own points, so that none is padded with zeros.

Interpolation amplifies rounding, ever more with longer kernels, so this is for float32 and three taps.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from orthokit.operators import Geometry
from orthokit.penalties._products import multiply, squared_norms

_MOST_TAPS, _MOST_POINTS = 3, 25
# Narrower layers are not limited by their products. Wider ones need the Fourier form's bands, for memory.
_FEWEST_CHANNELS, _MOST_ENTRIES = 64, 2**20
_CACHE_LINE = 64


class _Transform(NamedTuple):
    """Constant matrices for points in this order: one of each pair, their own mirror images, the others."""

    pairs: int
    forward: Tensor
    """From taps to points."""
    backward: Tensor
    identity: Tensor
    """The products that an orthogonal kernel may have, as multiples of the identity."""
    mixing: Tensor
    """From residuals to the gradients of those that are not mirror images."""
    lags: Tensor | None
    """With a stride, from residuals to half of the lags, weighted to stand for all."""


def suits_toom_cook(geometry: Geometry) -> bool:
    """Return whether a layer's error is quicker, and nearly as accurate, in this form."""
    return (
        max(geometry.taps, default=1) in range(2, _MOST_TAPS + 1)
        and math.prod(2 * size - 1 for size in geometry.taps) <= _MOST_POINTS
        and min(geometry.outputs, geometry.columns) >= _FEWEST_CHANNELS
        and geometry.outputs * geometry.columns <= _MOST_ENTRIES
    )


def toom_cook_errors(
    kernels: Tensor, taps: tuple[int, ...], gradient: bool, stride: tuple[int, ...] | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the row error of each ``(prod(taps), batch, rows, columns)`` kernel, and its gradient."""
    count, batch, rows, columns = kernels.shape
    transform = _transform(taps, stride or (1,) * len(taps), kernels.dtype)
    points, size = len(transform.forward), max(rows, columns)
    planes, spare, mixed = _scratch(
        (points * batch, rows, columns),
        (points * batch * rows * size,),
        (points * batch, rows, rows),
        like=kernels,
    )
    paired, half = transform.pairs * batch, (points - transform.pairs) * batch
    first, own, second = slice(paired), slice(paired, half), slice(half, None)

    torch.mm(transform.forward, kernels.reshape(count, -1), out=planes.view(points, -1))
    residuals = spare[: len(planes) * rows * rows].view(-1, rows, rows)
    multiply(planes[first], planes[second].mT, residuals[first])
    multiply(planes[own], planes[own].mT, residuals[own])
    residuals[second] = residuals[first].mT
    residuals.view(points, batch, rows, rows).diagonal(dim1=2, dim2=3).sub_(transform.identity)
    torch.mm(transform.mixing, residuals.view(points, -1), out=mixed[:half].view(len(transform.mixing), -1))
    if transform.lags is None:
        parts = residuals[:half].mul_(mixed[:half]).sum((1, 2))
        parts[first] *= 2
    else:  # The phases' residuals may cancel, and a sum of products would then be all rounding.
        parts = squared_norms((transform.lags @ residuals.view(points, -1)).view(-1, rows, rows))
    errors = parts.view(-1, batch).sum(0)
    if not gradient:
        return errors, None

    mixed[second] = mixed[first].mT
    gradients = spare[: planes.numel()].view_as(planes)
    for part, mirrored in ((first, second), (own, own), (second, first)):
        multiply(mixed[part], planes[mirrored], gradients[part])
    # A small product for each row is quicker than one long, thin one.
    by_row = gradients.view(points, -1, columns).transpose(0, 1)
    result = planes.view(-1)[: kernels.numel()].view(-1, count, columns)
    torch.bmm(transform.backward.expand(len(by_row), -1, -1), by_row, out=result)
    return errors, result.transpose(0, 1).view(kernels.shape)


def _scratch(*shapes: tuple[int, ...], like: Tensor) -> list[Tensor]:
    """Return uninitialised CPU tensors in one block.

    The first touch of each page costs more than the arithmetic on it. NumPy asks for huge pages, and torch
    does not.
    """
    sizes = [math.prod(shape) for shape in shapes]
    block = torch.from_numpy(np.empty(sum(sizes) * like.itemsize + _CACHE_LINE, np.uint8))
    block = block[-block.data_ptr() % _CACHE_LINE :][: sum(sizes) * like.itemsize].view(like.dtype)
    return [part.view(shape) for part, shape in zip(block.split(sizes), shapes, strict=True)]


@functools.cache
def _transform(kernel: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> _Transform:
    with torch.device("cpu"):
        axes = zip(*map(_axis, kernel, stride), strict=True)
        forward, interpolation, identity, mirror = (functools.reduce(torch.kron, part) for part in axes)
        partner, index = mirror.argmax(1), torch.arange(len(mirror))
    first = index[index < partner]
    order = torch.cat([first, index[index == partner], partner[first]])
    forward, interpolation = forward[order], interpolation[:, order]
    # Opposite lags are each other's transposes, so all but lag zero count twice.
    lags = interpolation[len(interpolation) // 2 :] * math.sqrt(2)
    lags[0] /= math.sqrt(2)
    mixing = (interpolation.T @ interpolation)[: len(order) - len(first)]
    forward, backward, identity, mixing, lags = (
        matrix.to(dtype).contiguous()
        for matrix in (forward, 4 * forward.T, identity[order, None, None], mixing, lags)
    )
    return _Transform(len(first), forward, backward, identity, mixing, lags if max(stride) > 1 else None)


def _axis(size: int, stride: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return one axis's maps from taps to points and points to lags, its identity, and its mirror map."""
    longest = -(-size // stride)
    forward, interpolation, identity, mirror = [], [], [], []
    for phase in range(min(size, stride)):
        taps = torch.eye(size, dtype=torch.float64)[phase::stride]
        count, margin = 2 * len(taps) - 1, longest - len(taps)
        # Even spacing on a half circle is close to the best conditioning that real points can have.
        angles = math.pi * (1 / 4 + (torch.arange(count, dtype=torch.float64) - count // 2) / count)
        products = _monomials(angles, count)
        forward.append(_monomials(angles, len(taps)) @ taps)
        interpolation.append(pad(products.inverse(), (0, 0, margin, margin)))
        identity.append(products[:, count // 2] * (phase == 0))
        mirror.append(torch.eye(count).flip(0))
    return torch.cat(forward), torch.cat(interpolation, 1), torch.cat(identity), torch.block_diag(*mirror)


def _monomials(angles: Tensor, count: int) -> Tensor:
    powers = torch.arange(count)
    return angles.cos()[:, None] ** powers * angles.sin()[:, None] ** powers.flip(0)
