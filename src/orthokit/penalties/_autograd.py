"""The penalty as one differentiable operation, for eager and for compiled code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32
from orthokit._core.isolation import device_of
from orthokit.operators import Geometry, check_weights, checked_geometry
from orthokit.penalties import _graphs
from orthokit.penalties._evaluate import Formula, evaluate


def orthogonality_error(layer: nn.Module) -> Tensor:
    """Return how far a layer is from orthogonal: 0 when it is as orthogonal as its shape allows.

    With ``A`` the layer's matrix on a large periodic input, it is the smaller of ``‖A·Aᵀ − I‖²``
    and ``‖Aᵀ·A − I‖²`` per output position, leaving out inputs that a stride skips. The result is a
    differentiable scalar in at least float32, for any Linear, Conv or ConvTranspose layer.

    >>> layer = nn.Conv1d(1, 1, 3)
    >>> layer.weight.data = torch.tensor([[[1.0, 0, 1]]]) / 2**0.5
    >>> round(orthogonality_error(layer).item(), 5)
    0.5

    Wang, Chen, Chakraborty and Yu, "Orthogonal Convolutional Neural Networks", CVPR 2020.
    """
    geometry = checked_geometry(layer)
    # Reading a value would stall a GPU in a training step, or split a compiled graph.
    if not torch.compiler.is_compiling() and (device_of(layer).type == "cpu" or not torch.is_grad_enabled()):
        check_weights(layer)
    return total_error([layer.weight], (geometry,), Formula())  # type: ignore[list-item]


def total_error(weights: Sequence[Tensor], geometries: tuple[Geometry, ...], formula: Formula) -> Tensor:
    """Return the formula's differentiable sum over the weights."""
    if torch.compiler.is_compiling() or set(map(type, weights)) != {nn.Parameter}:
        # Under FSDP2 a weight is a shard. Gathering is differentiable, so each rank gets its own gradient.
        weights = [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in weights]
    if torch.compiler.is_compiling():
        groups = [geometry.groups for geometry in geometries]
        strides = [step for geometry in geometries for step in geometry.stride]
        return _opaque_error(list(weights), groups, strides, *formula)[0]
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
        return _Error.apply(geometries, formula, *weights)
    with torch.no_grad():
        return evaluate(weights, geometries, formula, gradient=False).total


class _Error(torch.autograd.Function):
    """The gradient shares most of its work with the value, so the forward pass computes both."""

    @staticmethod
    def forward(ctx: Any, geometries: tuple[Geometry, ...], formula: Formula, *weights: Tensor) -> Tensor:
        ctx.settings, ctx.in_place = (geometries, formula), not _graphs.may_replay(weights[0])
        total, ctx.gradients = _graphs.evaluate_quickly(weights, geometries, formula)
        ctx.save_for_backward(*weights)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "The orthogonality penalty has no second derivative. Keep it out of the loss that you "
                "differentiate with create_graph=True, and use penalty.add_gradients_() instead."
            )
        # New memory costs more than the multiplication, so the gradients are handed over. A second pass
        # through a retained graph computes them again.
        gradients = ctx.gradients or evaluate(ctx.saved_tensors, *ctx.settings, gradient=True).gradients
        ctx.gradients = None
        return None, None, *scaled(gradients, outer, in_place=ctx.in_place)


def scaled(gradients: Sequence[Tensor], factor: Tensor, *, in_place: bool = False) -> Sequence[Tensor]:
    """Return the gradients times a scalar, which may be on another device."""
    if set(map(Tensor.get_device, gradients)) != {factor.get_device()}:
        return [gradient * factor.to(gradient.device) for gradient in gradients]
    if in_place:
        torch._foreach_mul_(list(gradients), factor)
        return gradients
    return torch._foreach_mul(list(gradients), factor)


@torch.library.custom_op("orthokit::error", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque_error(
    weights: list[Tensor], groups: list[int], strides: list[int], kind: str, squared: bool, products: str
) -> list[Tensor]:
    """Return the total and then each gradient. The compiler calls this whole, as it is already tuned."""
    steps = iter(strides)
    geometries = tuple(
        Geometry(count, outputs // count, inputs, tuple(kernel), tuple(next(steps) for _ in kernel))
        for count, (outputs, inputs, *kernel) in zip(groups, (w.shape for w in weights), strict=True)
    )
    total, gradients = _graphs.evaluate_quickly(weights, geometries, Formula(kind, squared, products))
    # The compiler may reuse what we return, so that must share no memory with a batch or a CUDA graph.
    return [total.clone(), *torch._foreach_mul(list(gradients), 1)]


@_opaque_error.register_fake
def _(weights: list[Tensor], *settings: object) -> list[Tensor]:
    gradients = [torch.empty_like(w, dtype=at_least_float32(w.dtype)) for w in weights]
    return [gradients[0].new_empty(()), *gradients]


def _save_gradients(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, outer: list[Tensor]) -> tuple[list[Tensor] | None, ...]:
    return [gradient * outer[0] for gradient in ctx.saved_tensors], None, None, None, None, None


_opaque_error.register_autograd(_scale_gradients, setup_context=_save_gradients)
