"""A model as steps between numbered values, and the bound that follows from them.

Every number that depends on the input has an id: the step that made it, its place in that step's output,
and two bits for which of the two traced samples it depends on. A constant's id is 0. An operation that
only moves numbers moves their ids, and is no step.

The bound runs backward. Given weights ``w`` on a step's outputs, the step finds weights ``v`` on its inputs
with ``Σ w·Δoutput² ≤ Σ v·Δinput²`` for any change. From weights of 1 on the model's output, the largest
weight to reach its input is the square of a Lipschitz bound. A number that is used twice gathers weight
twice, so splits, shifts and concatenations cost only what they must.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from orthokit.operators import check_memory

SAMPLE_BITS = 3
_PLACE_SHIFT, _STEP_SHIFT = 2, 34
_INPUT = 1

Weights = dict[int, Tensor]


class Unbounded(Exception):
    """An operation has no bound. The argument completes a sentence that begins with its name."""


@dataclass
class Step:
    """One operation on numbers that depend on the input."""

    operands: list[Tensor]
    """The ids of what it reads."""
    pull: Callable[[Tensor], Sequence[Tensor]]
    """From weights on the output to weights on each operand, which may be left to broadcast."""
    roundings: float = 0
    """Its relative error, in units of the rounding of its type."""
    slope: Tensor | None = None
    """Of a step that scales and shifts each number."""
    matrix: Tensor | None = None
    """Of a step that is a linear layer on its operand's rows."""
    keeps_margins: bool = False
    """Whether it subtracts one number from all of a row."""
    shape: tuple[int, ...] = ()
    unit: float = 0
    """The rounding of its type."""
    norms: list[float] = field(default_factory=list)
    """Of one sample's output and then its operands, as traced."""


class Bound(NamedTuple):
    """A Lipschitz bound, and an allowance for rounding of ``error + error_rate * distance``.

    The distance is that of an input from the traced one.
    """

    lipschitz: float
    error: float
    error_rate: float


class Graph:
    """The steps, in the order in which they ran. The first is the input."""

    def __init__(self) -> None:
        self.steps: dict[int, Step] = {}
        self.sorts: list[tuple[Tensor, Tensor, Tensor]] = []
        """The ids and values that the latest sorts read, and the ids that they gave."""
        self.deferred: list[Callable[[], object]] = []
        """Cached work to do in order once the trace has ended. On demand, it would recurse without limit."""
        self._count = 0

    def add(self, step: Step, samples: Tensor) -> Tensor:
        """Record a step whose outputs depend on these samples, and return their ids."""
        if (samples == SAMPLE_BITS).any():
            raise Unbounded("mixes the samples of a batch")
        self._count += samples.numel()
        check_memory(16 * self._count, "Tracing this model")
        number, step.shape = len(self.steps) + 1, tuple(samples.shape)
        self.steps[number] = step
        first, stride = number << _STEP_SHIFT, 1 << _PLACE_SHIFT
        ids = torch.arange(first, first + samples.numel() * stride, stride, device="cpu").view(samples.shape)
        return ids.bitwise_or_(samples).mul_(samples > 0)

    def source(self, ids: Tensor) -> tuple[Step, Tensor] | None:
        """Return the step that made all of these numbers and their places in its output, if one did."""
        first, last = map(int, (ids >> _STEP_SHIFT).aminmax())
        return (self.steps[first], _places(ids)) if first == last > 0 else None

    def bound(self, outputs: Sequence[Tensor]) -> Bound:
        """Return the bound from the input to all of these numbers together."""
        weights: Weights = {}
        for ids in outputs:
            self._spread(weights, ids, _one())
        error = rate = 0.0
        while weights and (number := max(weights)) > _INPUT:
            step = self.steps[number]
            gains = [part.max().sqrt().item() for part in self._pull(weights, number)]
            if step.roundings:
                rate += step.roundings * step.unit
                error += step.roundings * step.unit * max(map(math.prod, zip(gains, step.norms, strict=True)))
        square = weights[_INPUT].max().item() if weights else 0.0
        # The first factor covers the rounding of this computation itself.
        lipschitz = math.inf if math.isnan(square) else (1 + 1e-9) * math.sqrt(square)
        return Bound(lipschitz, error, rate * lipschitz)

    def relative_bounds(self, operands: Sequence[Tensor]) -> list[float]:
        """Return each operand's bound from the last step through which all of them pass."""
        branches: list[Weights] = [{} for _ in operands]
        for weights, ids in zip(branches, operands, strict=True):
            self._spread(weights, ids, _one())
        while len(numbers := set().union(*branches)) > 1:
            for weights in branches:
                if max(numbers) in weights:
                    self._pull(weights, max(numbers))
        return [max((part.max().sqrt().item() for part in each.values()), default=0.0) for each in branches]

    def _pull(self, weights: Weights, number: int) -> list[Tensor]:
        """Move a step's weights to its operands. Return those that it had, and those that it gave."""
        step = self.steps[number]
        own = weights.pop(number).view(step.shape)
        pulled = step.pull(own)
        for ids, part in zip(step.operands, pulled, strict=True):
            self._spread(weights, ids, part)
        return [own, *pulled]

    def _spread(self, weights: Weights, ids: Tensor, amounts: Tensor) -> None:
        amounts, ids = amounts.expand(ids.shape).flatten(), ids.flatten()
        numbers, places = ids >> _STEP_SHIFT, _places(ids)
        present = numbers.bincount().nonzero()[:, 0].tolist()
        for number in filter(None, present):
            chosen = numbers == number if len(present) > 1 else slice(None)
            if number not in weights:
                weights[number] = amounts.new_zeros(math.prod(self.steps[number].shape))
            weights[number].scatter_add_(0, places[chosen], amounts[chosen])


def samples_of(ids: Tensor, dims: Sequence[int] = ()) -> Tensor:
    """Return which samples each number depends on, or those along ``dims`` together."""
    samples = (ids & SAMPLE_BITS).byte()
    if not dims:
        return samples
    return (samples & 1).amax(tuple(dims), True) | (samples & 2).amax(tuple(dims), True)


def _places(ids: Tensor) -> Tensor:
    return (ids & ((1 << _STEP_SHIFT) - 1)) >> _PLACE_SHIFT


def _one() -> Tensor:
    return torch.ones((), dtype=torch.float64, device="cpu")
