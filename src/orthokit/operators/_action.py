"""A layer as a linear map on inputs of one size, with its own padding and without its bias."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32, float64_device
from orthokit._core.isolation import in_mode, no_autocast
from orthokit.operators._geometry import Geometry
from orthokit.operators._layers import PRODUCTS, checked_geometry

Size = int | Sequence[int]

_MOST_BYTES = 8 * 2**30
_BASIS_ENTRIES = 2**20


def dense_matrix(layer: nn.Module, input_size: Size = ()) -> Tensor:
    """Return the matrix that takes a flattened input to the flattened output, less the bias.

    ``input_size`` is the spatial size. A matrix of over 8 GiB is refused.

    >>> layer = nn.Conv1d(1, 1, 2, padding=1)
    >>> layer.weight.data = torch.tensor([[[1.0, 2]]])
    >>> dense_matrix(layer, 2).tolist()
    [[2.0, 0.0], [1.0, 2.0], [0.0, 1.0]]
    """
    action = Action(layer, input_size)
    return action.matrix(at_least_float32(action.weight.dtype)).to(action.weight.device)


class Action:
    """Applies a layer's weight as the layer would, to a batch of any float type."""

    def __init__(self, layer: Any, input_size: Size) -> None:
        self.layer, self.geometry = layer, checked_geometry(layer)
        self.size = spatial_size(input_size, self.geometry)
        with torch.no_grad(), in_mode(layer, training=False):
            self.weight: Tensor = layer.weight.detach()
        if not self.weight.isfinite().all():
            raise InputError("The layer's weight holds NaN or infinity.")

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return (self.layer.in_channels, *self.size) if self.size else (self.geometry.inputs,)

    def output_count(self) -> int:
        """Return how many numbers one output has, without computing any."""
        try:
            return self(torch.empty(1, *self.input_shape, device="meta")).numel()
        except RuntimeError as error:
            raise InputError(f"This layer cannot take an input of size {self.size}: {error}") from error

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self.size:
            return inputs @ self.weight.to(inputs).T
        # The layer's own forward pass pads, in whatever way it has. We stop it at its product.
        try:
            with in_mode(self.layer, training=False), _FirstProduct(self.weight.to(inputs)):
                self.layer.forward(inputs)
        except _Product as product:
            return product.args[0]
        raise InputError(f"This {type(self.layer).__name__} does not convolve its input.")

    @torch.no_grad()
    def matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the dense matrix."""
        rows, columns = self.output_count(), math.prod(self.input_shape)
        device = float64_device(self.weight.device)
        check_memory(rows * columns * dtype.itemsize, f"The {rows:,}×{columns:,} matrix of this layer")
        transposed = torch.empty(columns, rows, dtype=dtype, device=device)
        exact = dtype if device.type == "cpu" else torch.float64  # A GPU may round float32 to ten bits.
        size = max(1, _BASIS_ENTRIES // max(rows, columns))
        for start in range(0, columns, size):
            basis = torch.zeros(min(size, columns - start), columns, dtype=exact, device=device)
            basis.diagonal(start).fill_(1)
            with no_autocast(device):
                transposed[start : start + size] = self(basis.view(-1, *self.input_shape)).flatten(1)
        return transposed.T


def spatial_size(input_size: Size, geometry: Geometry) -> tuple[int, ...]:
    """Return a length for each of the layer's spatial axes. A linear layer has none."""
    axes = len(geometry.kernel)
    size = tuple(input_size) if isinstance(input_size, Sequence) else (input_size,) * axes
    if axes and (len(size) != axes or not all(isinstance(n, Integral) and n > 0 for n in size)):
        raise InputError(
            f"input_size must be the {axes} spatial lengths, such as {(32,) * axes}, not {input_size}."
        )
    return tuple(map(int, size[:axes]))


def check_memory(needed: int, what: str) -> None:
    """Refuse at once what would not fit."""
    if needed > _MOST_BYTES:
        raise InputError(
            f"{what} would take {needed / 2**30:,.1f} GiB, and the limit is {_MOST_BYTES >> 30}. "
            "Use a smaller input_size."
        )


class _Product(Exception):
    """Ends a forward pass, carrying its product."""


class _FirstProduct(TorchFunctionMode):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in PRODUCTS and func.__name__.startswith("conv"):
            settings = {
                name: value for name, value in kwargs.items() if name not in ("input", "weight", "bias")
            }
            raise _Product(
                func(args[0] if args else kwargs["input"], self.weight, None, *args[3:], **settings)
            )
        return func(*args, **kwargs)
