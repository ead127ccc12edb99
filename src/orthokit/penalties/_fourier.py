"""The orthogonality error of a batch of kernels and its gradient, in the frequency domain.

With frequency response ``K = R + iJ`` and ``P = R + J``, the real matrix

    H = P·Pᵀ − 2·R·Jᵀ − I

has the real part of ``K·Kᴴ − I`` as its symmetric part and the imaginary part as its antisymmetric part,
so both have one norm. The error is the mean of ``‖H‖²`` over frequencies. That takes two real products,
and the gradient three more. ``P``, ``−2R`` and ``J`` are all linear in the kernel, so one constant matrix
makes them, and its transpose takes their gradients back.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from orthokit._core.hardware import at_least_float32
from orthokit.operators import half_spectrum
from orthokit.penalties._kind import PenaltyKind
from orthokit.penalties._products import multiply, squared_norms

# The matrix grows with the square of the number of taps, so past this an FFT is cheaper.
LARGEST_DFT_MATRIX = 343
# Bytes in a temporary tensor. A CPU wants them in its cache; a GPU wants few, large launches.
_CPU_BUDGET, _GPU_BUDGET = 2**24, 2**28


class _Band(NamedTuple):
    """Some frequencies, as the matrices that lead from a kernel's taps to them and back."""

    forward: Tensor
    backward: Tensor
    weights: Tensor
    """Each frequency's weight in the mean."""


def fourier_errors(
    kernels: Tensor, taps: tuple[int, ...], gradient: bool, budget: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return each kernel's error, and if asked the gradient of their sum.

    ``kernels`` is ``(prod(taps), batch, rows, columns)`` with ``rows <= columns``. Frequencies are
    taken in bands, so that a temporary tensor has about ``budget`` bytes.
    """
    if len(kernels) == 1:
        errors, gradients = _gram_errors(kernels[0], len(kernels[0]), gradient, scale=2)
        return errors, None if gradients is None else gradients[None]
    if len(kernels) > LARGEST_DFT_MATRIX:
        return _fft_errors(kernels, taps, gradient)
    count, batch, rows, columns = kernels.shape
    flat = kernels.reshape(count, -1)
    frequencies = math.prod(2 * size - 1 for size in taps) // 2 + 1
    budget = budget or (_CPU_BUDGET if kernels.is_cpu else _GPU_BUDGET)
    width = max(1, budget // (3 * max(flat.shape) * flat.itemsize))
    parts, total = [], None
    for start in range(0, frequencies, width):
        band = _band(taps, start, min(start + width, frequencies), kernels.dtype, kernels.device)
        planes = (band.forward @ flat).view(-1, rows, columns)
        norms, gradients = _gram_errors(planes, len(band.weights) * batch, gradient)
        parts.append(band.weights @ norms.view(-1, batch))
        if gradients is not None:
            gradients = gradients.view(-1, flat.shape[1])
            total = band.backward @ gradients if total is None else total.addmm_(band.backward, gradients)
    return functools.reduce(torch.add, parts), None if total is None else total.view(kernels.shape)


conv = PenaltyKind(fourier_errors, default_strength=1e-4, flattened=False, allows_bfloat16=True)
kernel = conv._replace(flattened=True)


def _gram_errors(planes: Tensor, count: int, gradient: bool, scale: int = 1) -> tuple[Tensor, Tensor | None]:
    """Return ``‖H‖²`` for ``count`` responses, and half of its gradient with respect to ``planes``.

    ``planes`` stacks every ``P``, then every ``−2R``, then every ``J``. The first responses may be real,
    and those have only a ``P``. If all are real, ``scale`` multiplies the gradient at no cost.
    """
    complex_count = (len(planes) - count) // 2
    sizes = [count, complex_count, complex_count]
    both, real, imaginary = planes.split(sizes)
    residual = planes.new_empty(count, planes.shape[1], planes.shape[1])
    complex_residual = residual[count - complex_count :]
    multiply(both, both.mT, residual)
    if complex_count:
        multiply(real, imaginary.mT, complex_residual, add=True)
    residual.diagonal(dim1=1, dim2=2).sub_(1)
    errors = squared_norms(residual)
    if not gradient:
        return errors, None
    gradients = torch.empty_like(planes)  # A transposed matrix's gradient then lies as its weight does.
    of_both, of_real, of_imaginary = gradients.split(sizes)
    if complex_count:
        multiply(complex_residual, imaginary, of_real)
        multiply(complex_residual.mT, real, of_imaginary)
    multiply(residual + residual.mT if complex_count else residual.mul_(2 * scale), both, of_both)
    return errors, gradients


def _fft_errors(kernels: Tensor, taps: tuple[int, ...], gradient: bool) -> tuple[Tensor, Tensor | None]:
    axes, grid = tuple(range(len(taps))), [2 * size - 1 for size in taps]
    wide = kernels.to(at_least_float32(kernels.dtype))
    response = torch.fft.rfftn(wide.unflatten(0, taps), grid, axes)
    residual = response @ response.mH
    residual.diagonal(dim1=-2, dim2=-1).sub_(1)
    errors = torch.fft.irfftn(residual, grid, axes).square().sum((*axes, -2, -1))
    if not gradient:
        return errors, None
    gradients = torch.fft.irfftn(residual @ response, grid, axes)[tuple(map(slice, taps))]
    return errors, 4 * gradients.reshape(kernels.shape)


@functools.cache  # Never evicted: a CUDA graph may be reading these tensors.
def _band(taps: tuple[int, ...], start: int, stop: int, dtype: torch.dtype, device: torch.device) -> _Band:
    spectrum = half_spectrum(taps, start, stop)
    # Conjugate frequencies contribute equally, so all but frequency zero count twice.
    weights = torch.full_like(spectrum.real[:, 0], 2 / math.prod(2 * size - 1 for size in taps))
    first_complex = int(start == 0)
    weights[:first_complex] /= 2
    complex_rows, complex_weights = spectrum[first_complex:], weights[first_complex:]
    forward = torch.cat([spectrum.real + spectrum.imag, -2 * complex_rows.real, complex_rows.imag])
    backward = forward.T * 2 * torch.cat([weights, complex_weights, complex_weights])
    return _Band(
        forward.to(device, dtype),
        backward.contiguous().to(device, dtype),
        weights.to(device, at_least_float32(dtype)),
    )
