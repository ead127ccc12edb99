"""Spectral normalisation by the norm of the operator, not of the flattened kernel."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils import parametrize

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32
from orthokit._core.isolation import no_autocast
from orthokit.operators import Action, Size, has_own_forward

Module = TypeVar("Module", bound=nn.Module)

# A convolution's largest singular values lie close together, so the power iteration needs a long start.
_FIRST_ITERATIONS = 100


def spectral_norm(
    layer: Module, input_size: Size = (), *, n_power_iterations: int = 1, eps: float = 1e-12
) -> Module:
    """Divide the layer's weight by its spectral norm on inputs of this spatial size, with its own padding.

    ``torch.nn.utils.parametrizations.spectral_norm`` uses the norm of the flattened kernel, which leaves
    a convolution's own norm above 1. As there, each forward pass in training takes ``n_power_iterations``,
    and ``parametrize.remove_parametrizations`` undoes it. The estimate comes from below: for a proof, use
    :func:`norm_bound`.

    >>> from orthokit import operator_norm
    >>> layer = spectral_norm(nn.Conv2d(4, 4, 3, padding=1), 8)
    >>> round(float(operator_norm(layer, 8)), 1)
    1.0
    """
    if n_power_iterations < 1:
        raise InputError(f"n_power_iterations must be at least 1, not {n_power_iterations}.")
    action = Action(layer, input_size)
    action.output_count()  # Refuses a size that the layer cannot take.
    if has_own_forward(layer):
        raise InputError(
            f"This {type(layer).__name__} has its own forward pass, whose padding is unknown. "
            "Use a plain layer of torch.nn."
        )
    parametrize.register_parametrization(layer, "weight", _SpectralNorm(action, n_power_iterations, eps))
    return layer


class _SpectralNorm(nn.Module):
    _v: Tensor
    """The input that the layer stretches most, of unit length."""

    def __init__(self, action: Action, n_power_iterations: int, eps: float) -> None:
        super().__init__()
        self.n_power_iterations, self.eps = n_power_iterations, eps
        self.padding, self.settings = _arguments_of(action.layer)
        start = torch.randn(1, *action.input_shape, generator=torch.Generator(), device="cpu")
        self.register_buffer("_v", (start / start.norm()).to(action.weight))
        with no_autocast(self._v.device):
            self._iterate(action.weight.to(at_least_float32(action.weight.dtype)), _FIRST_ITERATIONS)

    def forward(self, weight: Tensor) -> Tensor:
        wide = weight.to(at_least_float32(weight.dtype))
        with no_autocast(weight.device):
            if self.training:
                self._iterate(wide.detach(), self.n_power_iterations)
            # A copy, because a second forward pass may move the vector before this one's backward pass.
            norm = self._apply_weight(wide, self._v.to(wide.dtype, copy=True)).norm()
        return (wide / norm.clamp(min=self.eps)).to(weight.dtype)

    def right_inverse(self, weight: Tensor) -> Tensor:
        """Take an assigned weight as it is."""
        return weight

    def _apply_weight(self, weight: Tensor, inputs: Tensor) -> Tensor:
        if not self.settings:
            return inputs.mm(weight.T)
        inputs = pad(inputs, *self.padding) if self.padding else inputs
        return torch.convolution(inputs, weight, None, **self.settings)

    @torch.no_grad()
    def _iterate(self, weight: Tensor, count: int) -> None:
        vector = self._v.to(weight.dtype)
        for _ in range(count):
            image, adjoint = torch.func.vjp(lambda inputs: self._apply_weight(weight, inputs), vector)[:2]
            (moved,) = adjoint(image / image.norm().clamp(min=self.eps))
            # A weight of zeros must not erase the vector for good.
            vector = torch.where((length := moved.norm()) > self.eps, moved / length, vector)
        self._v.copy_(vector)


def _arguments_of(layer: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of ``pad`` and of ``torch.convolution``. A linear layer has neither."""
    if isinstance(layer, nn.Linear):
        return (), {}
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    settings = {name: getattr(layer, name) for name in names}
    if layer.transposed:
        return (), settings
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    return (layer._reversed_padding_repeated_twice, mode), settings | {"padding": [0] * len(layer.stride)}
