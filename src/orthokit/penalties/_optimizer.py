"""Adding a term to the loss from inside an optimiser's step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

AddTerm = Callable[[int, Tensor | None, set[int]], Tensor]

_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__.co_qualname


def attach(optimizer: Optimizer, add_term: AddTerm, first_step: int) -> RemovableHandle:
    """Call ``add_term(step, loss_scale, ids_of_parameters)`` whenever the optimiser has fresh gradients."""
    return unwrap_optimizer(optimizer).register_step_pre_hook(_BeforeStep(add_term, first_step))


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimiser that runs the hooks, inside Accelerate's, Lightning's or timm's wrappers."""
    for name in ("optimizer", "_base_optimizer"):
        if isinstance(inner := getattr(optimizer, name, None), Optimizer):
            return unwrap_optimizer(inner)
    return optimizer


def in_nested_step(optimizer: Optimizer) -> bool:
    """Return whether the calling hook is run by ``super().step()``, inside a step that runs it too.

    Counting the calls would go wrong for good after an exception, so the call stack is read.
    """
    if torch.compiler.is_compiling() and type(optimizer).__module__.startswith("torch.optim"):
        return False  # These never nest, and the compiler cannot read the stack.
    frame, depth = inspect.currentframe(), 0
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == _HOOK_RUNNER and frame.f_locals.get("self") is optimizer:
            depth += 1
    return depth > 1


def parameter_ids(optimizer: Optimizer) -> set[int]:
    """Return the ids of the parameters that the optimiser updates."""
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


class _BeforeStep:
    def __init__(self, add_term: AddTerm, step: int) -> None:
        self.add_term, self.step = add_term, step

    def __call__(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if in_nested_step(optimizer):
            return None
        step, self.step = self.step, self.step + 1
        owned = parameter_ids(optimizer)
        # GradScaler leaves the unscaling to a fused optimiser, and tells it the scale through this attribute.
        scale = getattr(optimizer, "grad_scale", None)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self.add_term(step, scale, owned)
            return None

        def closure_with_term() -> Any:
            # The closure clears the gradients, so the term comes after it. L-BFGS needs the value too.
            loss = closure()
            term = self.add_term(step, scale, owned)
            return loss if loss is None else loss + term

        if len(args) > 1:
            return (args[0], closure_with_term, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_with_term}
