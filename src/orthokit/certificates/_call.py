"""One call of an ATen operation, as the rules see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orthokit.certificates._graph import Graph, Step, Unbounded


class Traced(NamedTuple):
    """A tensor that depends on the input: its ids, and its values before the call."""

    ids: Tensor
    values: Tensor


@dataclass
class Call:
    """An operation that has just run. A rule takes one, and returns the ids of its output."""

    graph: Graph
    function: Any
    arguments: dict[str, Any]
    """By their names in the operation's schema, with each tensor that depends on the input as ``Traced``."""
    output: Tensor

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def depends(self, name: str) -> bool:
        """Return whether an argument depends on the input."""
        return isinstance(self.arguments.get(name), Traced)

    def only(self, name: str) -> Traced:
        """Return an argument, which must be the only one that depends on the input."""
        if [key for key in self.arguments if self.depends(key)] != [name]:
            raise Unbounded("takes a weight or a factor that depends on the input")
        return self.arguments[name]

    def constant(self, name: str) -> Tensor:
        """Return a number or a constant tensor in float64."""
        return torch.as_tensor(self[name], dtype=torch.float64, device="cpu").clone()

    def with_replaced(self, replacements: dict[str, Any]) -> Tensor:
        """Run the operation again on the CPU, with some other arguments."""
        arguments = {name: _on_cpu(value) for name, value in (self.arguments | replacements).items()}
        # An operator's own first parameter is called self too, so ours cannot go by name.
        positional = [
            arguments.pop(part.name) for part in self.function._schema.arguments if not part.kwarg_only
        ]
        return self.function(*positional, **arguments)

    def add(self, step: Step, samples: Tensor, operands: list[Traced]) -> Tensor:
        """Record a step that makes the output, and return the output's ids."""
        if step.roundings:
            step.unit = torch.finfo(self.output.dtype).eps / 2
            tensors = [self.output, *(operand.values for operand in operands)]
            step.norms = [torch.linalg.vector_norm(part.double()).item() / 2**0.5 for part in tensors]
        return self.graph.add(step, samples.expand(self.output.shape))


Rule = Callable[[Call], Tensor]


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Traced):
        raise Unbounded("takes an index or a setting that depends on the input")
    if isinstance(value, list | tuple):
        return [_on_cpu(part) for part in value]
    return value.cpu() if isinstance(value, Tensor) else value
