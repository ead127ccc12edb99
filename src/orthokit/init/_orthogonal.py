"""Layers that are orthogonal as operators, not only as flattened kernels."""

import copy

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32, is_out_of_memory
from orthokit.init._transaction import Model, settable_layers, transaction
from orthokit.operators import Geometry, Layer, stored_weight


def orthogonal_(module: Model, *, gain: float = 1.0, spread: bool = True, seed: int = 0) -> Model:
    """Make a layer, or every trainable layer of a model, orthogonal: ``orthogonality_error`` becomes 0.

    On a periodic input, as with circular padding, all the layer's singular values are then ``gain``, which
    ``nn.init.orthogonal_`` does not achieve for a convolution. Zero padding lowers some at the borders, and
    reflect or replicate padding may raise some. With ``spread`` a kernel uses its whole window; without,
    only its central taps. Biases become zero.

    >>> from orthokit import orthogonality_error
    >>> orthogonality_error(orthogonal_(nn.Conv2d(16, 32, 3, stride=2))).item() < 1e-9
    True
    """
    with transaction(module, seed, reads_weights=False):
        for layer in settable_layers(module, parametrised=True):
            make_orthogonal(layer, gain, spread)
    return module


def make_orthogonal(layer: Layer, gain: float = 1.0, spread: bool = True, *, flattened: bool = False) -> None:
    """Set one layer from torch's global generator. ``flattened`` reads the kernel as one matrix."""
    geometry = Geometry.of(layer).flattened() if flattened else Geometry.of(layer)
    dtype = at_least_float32(layer.weight.dtype)
    groups, outputs, inputs = geometry[:3]
    # One tap of each phase reads each input once, so an orthogonal matrix there is an orthogonal operator.
    kernel = _orthonormal(groups, outputs, geometry.columns, dtype).unflatten(2, (inputs, *geometry.phases))
    for axis, (size, phases) in enumerate(zip(geometry.kernel, geometry.phases, strict=True), 3):
        steps = size - phases
        # One channel cannot be split, so its steps only move the tap: half each way keeps it central.
        for step in range(steps):
            if spread and inputs > 1:
                basis = _orthonormal(groups, inputs, inputs // 2, dtype)
                moved = (kernel.movedim(2, -1).flatten(1, -2) @ basis @ basis.mT).view_as(
                    kernel.movedim(2, -1)
                )
                moved = moved.movedim(-1, 2)
            else:
                moved = kernel * (step % 2)
            # Delaying an orthogonal part of the input by one position is itself orthogonal.
            edge = torch.zeros_like(kernel.narrow(axis, 0, 1))
            kernel = torch.cat([kernel - moved, edge], axis) + torch.cat([edge, moved], axis)
    weight = gain * kernel.flatten(0, 1).to(layer.weight)
    if stored_weight(layer) is not None:
        layer.weight.copy_(weight)
    elif _can_represent(layer, weight):
        layer.weight = weight  # The parametrisation works out the parameters that give this weight.
    else:
        raise InputError(
            f"The parametrisation of this {type(layer).__name__} cannot represent an orthogonal operator. "
            "Remove it, or initialise the other layers one by one."
        )
    if layer.bias is not None and layer.bias.requires_grad:
        nn.init.zeros_(layer.bias)


def _can_represent(layer: Layer, weight: Tensor) -> bool:
    trial = copy.deepcopy(layer)
    try:
        trial.weight = weight.clone()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False  # It has no inverse.
    return torch.allclose(trial.weight, weight, rtol=1e-2, atol=1e-4)


def _orthonormal(count: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Return uniformly random matrices whose rows or columns, whichever are fewer, are orthonormal."""
    factors = torch.linalg.qr(torch.randn(count, max(rows, columns), min(rows, columns), dtype=dtype))
    tall = (
        factors.Q * torch.copysign(torch.ones((), dtype=dtype), factors.R.diagonal(dim1=1, dim2=2))[:, None]
    )
    return tall if rows >= columns else tall.mT
