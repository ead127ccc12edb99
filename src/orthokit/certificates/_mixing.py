"""Rules for operations in which an output depends on several numbers: products, pools and sorts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from orthokit.certificates._call import Call, Rule, Traced
from orthokit.certificates._convolution import Axis, convolution_bound
from orthokit.certificates._graph import Step, Unbounded, samples_of
from orthokit.certificates._pointwise import summed

# A minimum is recognised as the partner of a maximum among this many sorts.
_REMEMBERED_SORTS = 8


def _block(
    call: Call,
    operand: Traced,
    dims: Sequence[int],
    gain: Callable[[], float],
    terms: int = 0,
    **kind: Any,
) -> Tensor:
    """Record a map with a bound of ``gain()`` that mixes ``dims``, and sums ``terms`` numbers at a time."""
    gain = functools.cache(gain)
    # The errors of a sum's terms mostly cancel, so they grow with the root of their count.
    step = Step([operand.ids], lambda weights: [weights.max() * gain() * gain()], math.sqrt(terms), **kind)
    return call.add(step, samples_of(operand.ids, dims), [operand])


def _convolution(call: Call) -> Tensor:
    operand, weight, groups = call.only("input"), call["weight"].clone(), call["groups"]
    ids, count = operand.ids, weight.ndim - 2
    settings = (_per_axis(call[name], count) for name in ("stride", "dilation", "padding"))
    axes = []
    for dim, (kernel, stride, dilation, padding) in enumerate(
        zip(weight.shape[2:], *settings, strict=True), 2
    ):
        axis = Axis(ids.shape[dim] + (0 if call["transposed"] else 2 * padding), kernel, stride, dilation)
        if call["transposed"]:
            axis = axis.transposed()
        elif not padding and (period := _period(ids, dim, axis)):
            axis, ids = axis._replace(length=period), ids.narrow(dim, 0, period)
        axes.append(axis)
    terms = weight.numel() // call.output.shape[1] + 1
    gain = functools.partial(convolution_bound, weight, groups, axes)
    return _block(call, operand._replace(ids=ids), range(1, ids.ndim), gain, terms)


def _period(ids: Tensor, dim: int, axis: Axis) -> int | None:
    """Recognise circular padding, which would otherwise count as repeating its input."""
    for period in range(axis.length - 1, axis.length - axis.extent, -1):
        if axis.wraps_at(period) and torch.equal(
            ids.narrow(dim, 0, axis.length - period), ids.narrow(dim, period, axis.length - period)
        ):
            return period
    return None


def _product(call: Call, left: str, right: str) -> Tensor:
    if call.depends(left) and call.depends(right):
        raise Unbounded("is a product of two activations, as in attention")
    on_rows = call.depends(left)
    weight = call[right].mT if on_rows else call[left]
    if weight.ndim == 3 and weight.stride(0) == 0:
        weight = weight[:1]
    weight = weight.clone()
    gain = functools.partial(convolution_bound, weight.flatten(0, -2), math.prod(weight.shape[:-2]), [])
    matrix = weight if on_rows and weight.ndim == 2 else None
    operand = call[left if on_rows else right]
    return _block(call, operand, [-1 if on_rows else -2], gain, weight.shape[-1], matrix=matrix)


def _product_and_sum(call: Call) -> Tensor:
    product = None
    if call.depends("mat1") or call.depends("mat2"):
        product = Traced(_product(call, "mat1", "mat2"), call.output)
    return summed(call, [(call["beta"], call["self"]), (call["alpha"], product)])


def _average(call: Call) -> Tensor:
    """For a matrix ``A`` with no negative entry, ``(A·x)² ≤ (A·1)·(A·x²)`` by Cauchy and Schwarz."""
    operand = call.only("self")
    ids = operand.ids
    if call.function.overloadpacket.__name__ in ("mean", "sum") and ids.numel() == call.output.numel():
        return ids.reshape(call.output.shape)
    wide = {"dtype": None} if "dtype" in call.arguments else {}
    template = Call(call.graph, call.function, call.arguments | wide | {"self": None}, torch.empty(0))

    def apply(values: Tensor) -> Tensor:
        return template.with_replaced({"self": values})

    def pull(weights: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            ones = weights.new_ones(ids.shape, requires_grad=True)
            sums = apply(ones)
            return list(torch.autograd.grad(sums, ones, weights * sums.detach()))

    first, second = (apply((ids & bit).double()) != 0 for bit in (1, 2))
    roundings = math.sqrt(max(16, ids.numel() / call.output.numel()))
    return call.add(Step([ids], pull, roundings), first.byte() | 2 * second.byte(), [operand])


def _max_pool(call: Call, count: int) -> Tensor:
    """A maximum moves no more than its window does, so only the overlap of windows counts."""
    operand = call["self"]
    if "output_size" in call.arguments:
        sizes = zip(operand.ids.shape[-count:], call.output.shape[-count:], strict=True)
        overlaps = [1 if before % after == 0 else -(-after // before) + 1 for before, after in sizes]
    else:
        settings = (call["kernel_size"], call["stride"] or call["kernel_size"], call["dilation"])
        overlaps = [
            -(-kernel // (stride // math.gcd(stride, dilation)))
            for kernel, stride, dilation in zip(*(_per_axis(part, count) for part in settings), strict=True)
        ]
    return _block(call, operand, range(-count, 0), lambda: math.sqrt(math.prod(overlaps)))


def _softmax(call: Call, *, log: bool) -> Tensor:
    """With ``p`` the probabilities, the Jacobians are ``diag(p) − p·pᵀ`` and ``I − 1·pᵀ``."""
    dim = call["dim"] % call.output.ndim
    size = call.output.shape[dim]
    gain, keeps_margins = math.sqrt(size) if log else 0.5, log and dim == call.output.ndim - 1
    return _block(call, call["self"], [dim], lambda: gain, size + 16, keeps_margins=keeps_margins)


def _sorted(call: Call, operand: Traced) -> Tensor:
    """Return the ids of the last axis in ascending order. Sorting lengthens no change.

    A maximum and a minimum of the same numbers get ids from one sort, so together their bound is 1.
    """
    ids, order = operand.ids.sort(stable=True)
    values = operand.values.cpu().gather(-1, order)  # Ids do not tell constants apart.
    for known_ids, known_values, result in call.graph.sorts:
        if torch.equal(ids, known_ids) and torch.equal(values, known_values):
            return result
    step = Step([ids], lambda weights: [weights.amax(-1, True)])
    result = call.graph.add(step, samples_of(ids, [-1]).expand(ids.shape))
    call.graph.sorts = [(ids, values, result), *call.graph.sorts][:_REMEMBERED_SORTS]
    return result


def _sort(call: Call) -> Tensor:
    dim = call["dim"]
    ids = _sorted(call, Traced(*(part.movedim(dim, -1) for part in call["self"])))
    return (ids.flip(-1) if call["descending"] else ids).movedim(-1, dim)


def _extreme(call: Call, place: int) -> Tensor:
    if "other" in call.arguments:
        pair = [_as_traced(call[name], call.output) for name in ("self", "other")]
        return _sorted(call, Traced(*(torch.stack(parts, -1) for parts in zip(*pair, strict=True))))[
            ..., place
        ]
    dims = call.arguments.get("dim")
    dims = (dims,) if isinstance(dims, int) else tuple(dims or range(call["self"].ids.ndim))
    last = tuple(range(-len(dims), 0))
    ids = _sorted(call, Traced(*(part.movedim(dims, last).flatten(last[0]) for part in call["self"])))
    return ids[..., place].reshape(call.output.shape)


def _as_traced(value: Traced | Tensor, like: Tensor) -> Traced:
    if not isinstance(value, Traced):
        value = Traced(torch.zeros((), dtype=torch.long, device="cpu"), value)
    return Traced(value.ids.expand(like.shape), value.values.to(like).expand(like.shape))


def _per_axis(setting: int | Sequence[int], count: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * count if len(values) == 1 else values


MIXING_RULES: dict[str, Rule] = {
    "convolution": _convolution,
    **dict.fromkeys(["mm", "bmm"], functools.partial(_product, left="self", right="mat2")),
    "addmm": _product_and_sum,
    **dict.fromkeys(
        [
            *("mean", "sum", "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
            *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "_upsample_bilinear2d_aa"),
        ],
        _average,
    ),
    **{
        name: functools.partial(_max_pool, count=count)
        for count in (2, 3)
        for name in (f"max_pool{count}d_with_indices", f"adaptive_max_pool{count}d")
    },
    "_softmax": functools.partial(_softmax, log=False),
    "_log_softmax": functools.partial(_softmax, log=True),
    "sort": _sort,
    **dict.fromkeys(["amax", "max", "maximum"], functools.partial(_extreme, place=-1)),
    **dict.fromkeys(["amin", "min", "minimum"], functools.partial(_extreme, place=0)),
}
