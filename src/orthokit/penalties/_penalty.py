"""The penalty over a whole model."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from orthokit._core.errors import InputError
from orthokit._core.registry import PENALTIES
from orthokit.operators import Geometry, Layer, check_weights, stored_weight, weight_parameters
from orthokit.penalties import _optimizer
from orthokit.penalties._autograd import scaled, total_error
from orthokit.penalties._evaluate import Formula
from orthokit.penalties._graphs import evaluate_quickly
from orthokit.penalties._kind import penalty_kind
from orthokit.penalties._report import LayerReport, PenaltyReport
from orthokit.penalties._selection import Selection, select

Precision = Literal["auto", "float32", "bfloat16"]


class OrthogonalityPenalty:
    """``strength`` times the sum of the chosen layers' orthogonality errors.

    Use one of three forms: add ``penalty()`` to the loss, call :meth:`add_gradients_` after the
    backward pass, or :meth:`attach` it to the optimiser.

    Args:
        model: Any module. The penalty follows it across devices and types.
        strength: A number, or a function of the step number. The default depends on ``kind``.
        kind: ``conv`` is the error of the whole operator. The others see only the kernel as a matrix.
        layers: ``auto`` leaves out the stem, output layers and depthwise layers, and ``all`` does not.
            Or a name pattern, a type, a module, a function of ``(name, layer)``, or a list of those.
        squared: If false, each layer contributes the root of its error.
        precision: The type of the matrix products. Under autocast, ``auto`` is bfloat16 wherever that
            is quicker. Otherwise it is float32, or float64 for float64 weights.
        every: Run on every n-th step only, n times as strongly.
        example: A batch on which ``auto`` sees the order in which the layers run. Most models need none.

    >>> model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU())
    >>> _ = nn.init.zeros_(model[0].weight)
    >>> round(OrthogonalityPenalty(model, strength=0.5)().item(), 4)
    4.0

    Wang, Chen, Chakraborty and Yu, "Orthogonal Convolutional Neural Networks", CVPR 2020.
    """

    def __init__(
        self,
        model: nn.Module,
        strength: float | Callable[[int], float] | None = None,
        kind: str = "conv",
        layers: Selection = "auto",
        *,
        squared: bool = True,
        precision: Precision = "auto",
        every: int = 1,
        example: Any = None,
    ) -> None:
        for name, value, choices in (
            ("kind", kind, PENALTIES),
            ("precision", precision, get_args(Precision)),
        ):
            if value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        self.strength = penalty_kind(kind).default_strength if strength is None else strength
        if not callable(self.strength) and not 0 <= self.strength < math.inf:
            raise InputError(f"strength must be finite and not negative, not {strength}.")
        if every < 1:
            raise InputError(f"every must be at least 1, not {every}.")
        self.kind, self.squared, self.precision, self.every = kind, squared, precision, every
        self._rows = select(model, layers, example)
        self._layers = [layer for _, layer, reason in self._rows if reason is None]
        self._geometries = tuple(map(Geometry.of, self._layers))
        # A model on the meta device may get its values later, and reading a shard would wait for other ranks.
        if not any(weight.is_meta or hasattr(weight, "full_tensor") for weight in model.parameters()):
            check_weights(model)

    def __call__(self, step: int | None = None) -> Tensor:
        """Return the penalty as a differentiable scalar. A schedule or ``every`` needs the ``step``."""
        return self._value(self._layers, self._geometries, self._strength_at(step))

    def add_gradients_(self, step: int | None = None) -> Tensor:
        """Add the penalty's gradient to each ``.grad``, and return its value.

        Call it once for each optimiser step: after ``scaler.unscale_``, and before clipping.
        """
        return self._add_gradients(step, None, None)

    def attach(self, optimizer: torch.optim.Optimizer, *, first_step: int = 0) -> RemovableHandle:
        """Add the gradient at each ``optimizer.step``, until ``.remove()`` is called on the result.

        It reaches only that optimiser's parameters. When resuming, give the steps so far as ``first_step``.
        """
        owned = _optimizer.parameter_ids(optimizer)
        if not any(_trained(layer, owned) for layer in self._layers):
            raise InputError(
                "This optimiser holds none of the penalised weights. Build both from the same model, "
                "after any sharding."
            )
        return _optimizer.attach(optimizer, self._add_gradients, first_step)

    @torch.no_grad()
    def report(self) -> PenaltyReport:
        """Return each layer's error, in at least float32, or the reason why it is skipped."""
        check_weights(nn.ModuleList(self._layers), finite=False)
        formula = Formula(self.kind, self.squared)
        return PenaltyReport(
            LayerReport(
                name,
                tuple(layer.weight.shape),
                None if reason else total_error([layer.weight], (Geometry.of(layer),), formula).item(),
                reason,
            )
            for name, layer, reason in self._rows
        )

    def _value(self, layers: list[Layer], geometries: tuple[Geometry, ...], strength: float) -> Tensor:
        if strength == 0:
            return torch.zeros((), device=layers[0].weight.device)
        weights: Sequence[Tensor] = _plain_weights(layers, None) or [layer.weight for layer in layers]
        return strength * total_error(weights, geometries, self._formula(weights[0]))

    def _strength_at(self, step: int | None) -> float:
        if step is None and (callable(self.strength) or self.every > 1):
            # Counting calls instead would go wrong under accumulation, closures and resuming.
            raise InputError("A strength schedule or every > 1 needs the step number: call penalty(step).")
        step = step or 0
        if step % self.every:
            return 0.0
        return self.every * (self.strength(step) if callable(self.strength) else self.strength)

    def _formula(self, weight: Tensor) -> Formula:
        if weight.is_meta:
            raise InputError(
                "The model is on the meta device and has no values. Load or initialise it first."
            )
        # Never float16, even under float16 autocast: a Gram matrix overflows it.
        automatic = "quickest" if torch.is_autocast_enabled(weight.device.type) else "float32"
        return Formula(self.kind, self.squared, automatic if self.precision == "auto" else self.precision)

    def _add_gradients(self, step: int | None, scale: Tensor | None, owned: set[int] | None) -> Tensor:
        strength = self._strength_at(step)
        weights = _plain_weights(self._layers, owned)
        if not weights or strength == 0:
            return self._add_through_autograd(strength, scale, owned)
        with torch.no_grad():
            total, gradients = evaluate_quickly(weights, self._geometries, self._formula(weights[0]))
            if scale is not None:
                gradients = scaled(gradients, scale.squeeze())
            _accumulate(weights, gradients, strength)
            return strength * total

    @torch.enable_grad()
    def _add_through_autograd(self, strength: float, scale: Tensor | None, owned: set[int] | None) -> Tensor:
        chosen = [index for index, layer in enumerate(self._layers) if _trained(layer, owned)]
        if not chosen:
            return torch.zeros(())
        layers = [self._layers[index] for index in chosen]
        value = self._value(layers, tuple(self._geometries[index] for index in chosen), strength)
        if value.requires_grad:
            parameters = [parameter for layer in layers for parameter in _trained(layer, owned)]
            # Unlike backward(), grad() runs none of the hooks with which DDP and FSDP reduce gradients.
            loss = value if scale is None else value * scale.squeeze()
            _accumulate(parameters, torch.autograd.grad(loss, parameters), 1.0)
        return value.detach()


def _plain_weights(layers: list[Layer], owned: set[int] | None) -> list[nn.Parameter]:
    """Return the weights if autograd would only pass their gradients on, and otherwise nothing."""
    if torch.compiler.is_compiling():
        return []
    weights = [
        weight
        for weight in map(stored_weight, layers)
        if type(weight) is nn.Parameter and weight.requires_grad and not weight._backward_hooks
    ]
    return (
        weights
        if len(weights) == len(layers) and (owned is None or owned.issuperset(map(id, weights)))
        else []
    )


def _accumulate(parameters: list[nn.Parameter], gradients: Sequence[Tensor], factor: float) -> None:
    targets = [parameter.grad for parameter in parameters]
    for index, target in enumerate(targets):
        if target is None:
            targets[index] = parameters[index].grad = torch.zeros_like(parameters[index])
    torch._foreach_add_(cast(list[Tensor], targets), list(gradients), alpha=factor)


def _trained(layer: Layer, owned: set[int] | None) -> list[nn.Parameter]:
    return [parameter for parameter in weight_parameters(layer) if owned is None or id(parameter) in owned]
