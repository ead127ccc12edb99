"""Rules for operations that move numbers, or work on each by itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orthokit.certificates._call import Call, Rule, Traced
from orthokit.certificates._graph import Step, Unbounded, samples_of

# Each activation's steepest slope, rounded up.
_EXACT_SLOPES = dict.fromkeys(["abs", "clamp", "clamp_max", "clamp_min", "hardtanh", "relu"], 1.0)
_ROUNDED_SLOPES = {
    **dict.fromkeys(["atan", "cos", "log_sigmoid_forward", "sin", "softshrink", "tanh"], 1.0),
    "gelu": 1.13,
    "hardsigmoid": 0.16667,
    "hardswish": 1.5,
    "mish": 1.09,
    "sigmoid": 0.25,
    "silu": 1.1,
}
_FUNCTION_ROUNDINGS = 4

# The arguments that hold the numbers which each operation moves.
_MOVES = {
    **dict.fromkeys(["cat", "stack"], ("tensors",)),
    **dict.fromkeys(["constant_pad_nd", "fill", "masked_fill"], ("self", "value")),
    "where": ("self", "other"),
    **dict.fromkeys(
        [
            *("channel_shuffle", "clone", "flip", "gather", "im2col", "index", "index_select"),
            *("pixel_shuffle", "pixel_unshuffle", "repeat", "roll", "zero"),
            *(f"{mode}_pad{axes}d" for mode in ("reflection", "replication") for axes in (1, 2, 3)),
            *(
                f"{kind}{axes}d"
                for kind in ("upsample_nearest", "_upsample_nearest_exact")
                for axes in (1, 2, 3)
            ),
        ],
        ("self",),
    ),
}


def scaled(call: Call, operand: Traced, slope: Any, roundings: float, *, affine: bool = False) -> Tensor:
    """Record a function of each number whose slope is at most ``slope``, or is just that if ``affine``."""
    slope = torch.as_tensor(slope, dtype=torch.float64, device="cpu")
    ids = operand.ids.expand(call.output.shape)
    step = Step([ids], lambda weights: [weights * slope**2], roundings, slope if affine else None)
    return call.add(step, samples_of(ids), [operand])


def summed(call: Call, terms: list[tuple[Any, Any]]) -> Tensor:
    """Record a sum of two ``(factor, term)``: ``(a + b)² ≤ a²/p + b²/(1 − p)`` for any ``p`` in (0, 1).

    With ``p`` in proportion to their bounds, the bounds add.
    """
    terms = [(factor, term) for factor, term in terms if isinstance(term, Traced)]
    if len(terms) == 1:
        return scaled(call, terms[0][1], terms[0][0], 1, affine=True)
    factors, operands = [abs(factor) for factor, _ in terms], [term for _, term in terms]
    ids, graph = [operand.ids.expand(call.output.shape) for operand in operands], call.graph

    @functools.cache
    def multipliers() -> list[float]:
        first, second = (a * b for a, b in zip(factors, graph.relative_bounds(ids), strict=True))
        p = min(max(first / (first + second), 1e-9), 1 - 1e-9) if 0 < first + second < torch.inf else 0.5
        return [factors[0] ** 2 / p, factors[1] ** 2 / (1 - p)]

    graph.deferred.append(multipliers)
    step = Step(ids, lambda weights: [weights * multiplier for multiplier in multipliers()], 1)
    return call.add(step, samples_of(ids[0] | ids[1]), operands)


def _activation(slope: float | Callable[[Call], Any], roundings: float = _FUNCTION_ROUNDINGS) -> Rule:
    def rule(call: Call) -> Tensor:
        operand = call.only("self")
        return scaled(call, operand, slope(call) if callable(slope) else slope, roundings)

    return rule


def _elu_slope(call: Call) -> float:
    if call["input_scale"] < 0:
        raise Unbounded("grows exponentially with these settings")
    return abs(call["scale"]) * max(1, abs(call["alpha"] * call["input_scale"]))


def _celu_slope(call: Call) -> float:
    if call["alpha"] < 0:
        raise Unbounded("grows exponentially with a negative alpha")
    return 1


def _softplus_slope(call: Call) -> float:
    # From the default threshold on, the jump is smaller than float32's rounding.
    if call["threshold"] < 20:
        raise Unbounded("jumps at a threshold below 20")
    return 1


def _multiply(call: Call) -> Tensor:
    if call.depends("self") and call.depends("other"):
        raise Unbounded("is a product of two activations")
    operand, factor = ("self", "other") if call.depends("self") else ("other", "self")
    return scaled(call, call[operand], call.constant(factor), 1, affine=True)


def _multiply_and_add(call: Call) -> Tensor:
    if call.depends("tensor1") and call.depends("tensor2"):
        raise Unbounded("is a product of two activations")
    operand, factor = ("tensor1", "tensor2") if call.depends("tensor1") else ("tensor2", "tensor1")
    product = None
    if call.depends(operand):
        product = Traced(scaled(call, call[operand], call.constant(factor), 1, affine=True), call.output)
    return summed(call, [(1, call["self"]), (call["value"], product)])


def _interpolate(call: Call) -> Tensor:
    if isinstance(weight := call["weight"], Traced | Tensor):
        raise Unbounded("has a known bound only with a number as its weight")
    return summed(call, [(1 - weight, call["self"]), (weight, call["end"])])


def _divide(call: Call) -> Tensor:
    if call.arguments.get("rounding_mode"):
        raise Unbounded("jumps when it rounds")
    return scaled(call, call.only("self"), 1 / call.constant("other"), 2, affine=True)


def _batch_norm(call: Call) -> Tensor:
    if call.arguments.get("training"):
        raise Unbounded("divides by a deviation of its input, not by a stored one")
    operand = call.only("input")
    slope = (call.constant("running_var") + call["eps" if "eps" in call.arguments else "epsilon"]).rsqrt()
    if call["weight"] is not None:
        slope = slope * call.constant("weight")
    slope = slope.view(-1, *[1] * (call.output.ndim - 2))
    return scaled(call, operand, slope, _FUNCTION_ROUNDINGS, affine=True)


def _move(call: Call, names: tuple[str, ...]) -> Tensor:
    def ids_of(value: Any) -> Any:
        if isinstance(value, Traced):
            return value.ids.double()  # Not every operation takes integers, and ids are exact in float64.
        if isinstance(value, list | tuple):
            return [ids_of(part) for part in value]
        return torch.zeros(value.shape, dtype=torch.float64, device="cpu") if isinstance(value, Tensor) else 0

    return call.with_replaced({name: ids_of(call[name]) for name in names}).long()


def _copy(call: Call, name: str) -> Tensor:
    if not call.depends(name):
        return torch.zeros(call.output.shape, dtype=torch.long, device="cpu")
    source = call[name]
    if torch.finfo(call.output.dtype).eps > torch.finfo(source.values.dtype).eps:
        return scaled(call, source, 1, 1, affine=True)
    return source.ids.expand(call.output.shape)


POINTWISE_RULES: dict[str, Rule] = {
    **{name: functools.partial(_move, names=names) for name, names in _MOVES.items()},
    "_to_copy": lambda call: _copy(call, "self"),
    "copy": lambda call: _copy(call, "src"),
    **{name: _activation(slope, 0) for name, slope in _EXACT_SLOPES.items()},
    **{name: _activation(slope) for name, slope in _ROUNDED_SLOPES.items()},
    "leaky_relu": _activation(lambda call: max(1, abs(call["negative_slope"])), 1),
    "_prelu_kernel": _activation(lambda call: call.constant("weight").abs().clamp(min=1), 1),
    "elu": _activation(_elu_slope),
    "celu": _activation(_celu_slope),
    "softplus": _activation(_softplus_slope),
    "neg": lambda call: scaled(call, call["self"], -1, 0, affine=True),
    "add": lambda call: summed(call, [(1, call["self"]), (call["alpha"], call["other"])]),
    "sub": lambda call: summed(call, [(1, call["self"]), (-call["alpha"], call["other"])]),
    "rsub": lambda call: summed(call, [(-call["alpha"], call["self"]), (1, call["other"])]),
    "mul": _multiply,
    "addcmul": _multiply_and_add,
    "lerp": _interpolate,
    "div": _divide,
    **dict.fromkeys(
        [
            "native_batch_norm",
            "_native_batch_norm_legit_no_training",
            "cudnn_batch_norm",
            "miopen_batch_norm",
        ],
        _batch_norm,
    ),
}
