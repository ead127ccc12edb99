"""What a penalty brings with it. To add one, define a ``PenaltyKind`` and list it in ``PENALTIES``."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from orthokit._core.registry import PENALTIES, lookup


class PenaltyKind(NamedTuple):
    """A formula with its gradient, and its default strength."""

    errors: Callable[[Tensor, tuple[int, ...], bool], tuple[Tensor, Tensor | None]]
    """Takes ``(prod(taps), batch, rows, columns)`` kernels with ``rows <= columns``, ``taps``, and whether
    the gradient is needed. Returns each kernel's value, and the gradient of their sum in a new tensor. It
    may be captured in a CUDA graph, so it must not read a value back from the device."""
    default_strength: float
    flattened: bool = True
    """Whether a kernel is read as one plain matrix, with a single tap."""
    allows_bfloat16: bool = False


def matrix_penalty(
    *, default_strength: float
) -> Callable[[Callable[[Tensor], tuple[Tensor, Tensor]]], PenaltyKind]:
    """Make a penalty of a function from ``(batch, rows, columns)`` matrices to their values and gradients."""

    def make(function: Callable[[Tensor], tuple[Tensor, Tensor]]) -> PenaltyKind:
        def errors(kernels: Tensor, *_: object) -> tuple[Tensor, Tensor]:
            values, gradients = function(kernels[0])
            return values, gradients.clone()  # It may be the weight itself.

        return PenaltyKind(errors, default_strength)

    return make


def penalty_kind(name: str) -> PenaltyKind:
    """Return the registered penalty of this name."""
    return lookup(PENALTIES, name)
