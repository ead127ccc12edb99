"""Watching a model run, one ATen operation at a time.

Ids are kept for each storage, not for each tensor. So a view needs no rule, and a write in place shows
through every alias, as it does for the values.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from orthokit._core.errors import InputError
from orthokit._core.isolation import full_precision, observing
from orthokit.certificates._call import Call, Traced
from orthokit.certificates._graph import Graph, Step, Unbounded
from orthokit.certificates._mixing import MIXING_RULES
from orthokit.certificates._pointwise import POINTWISE_RULES
from orthokit.operators import check_materialised

_RULES = POINTWISE_RULES | MIXING_RULES
_ALIASES = {"_unsafe_view", "as_strided_", "detach_", "squeeze_", "t_", "transpose_", "unsqueeze_"}
_READ_ONLY_A_SHAPE = {
    *(f"{kind}_like" for kind in ("empty", "full", "ones", "zeros")),
    *(f"new_{kind}" for kind in ("empty", "full", "ones", "zeros")),
}
_READ_VALUES = {"_local_scalar_dense", "equal", "is_nonzero", "allclose"}
_LEAVE_TORCH = {"__array__", "__dlpack__", "__reduce_ex__", "data_ptr", "numpy", "tolist"}
_INDEX = -1
"""The id of an output that jumps, such as the indices of a sort."""


class Trace(NamedTuple):
    """A model's graph on a batch of two, and the ids of its outputs."""

    graph: Graph
    outputs: list[Tensor]


def trace(model: nn.Module, sample: Tensor, outputs_of: Callable[[Any], list[Tensor]]) -> Trace:
    """Trace the model on two copies of a sample, and refuse it if any operation has no bound."""
    check_materialised(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("TorchScript may fuse operations out of sight. Give the model before scripting.")
    with observing(model), full_precision(sample.device):
        tracer, batch = _Tracer(), torch.stack([sample] * 2)
        samples = torch.tensor([1, 2], dtype=torch.uint8, device="cpu").view(2, *[1] * sample.ndim)
        tracer.write(batch, tracer.graph.add(Step([], lambda _: []), samples.expand(batch.shape)))
        try:
            with _Guard(tracer), tracer:
                result = model(batch)
        except _Refusal as refusal:
            tracer.refusal = tracer.refusal or refusal
        except Exception:
            if tracer.refusal is None:
                raise
        if tracer.refusal is not None:  # Even if the model caught it and went on.
            raise InputError(_explain(tracer.refusal, model)) from None
        outputs = outputs_of(result)
        ids = [part for part in map(tracer.read, outputs) if part is not None]
        if not ids or len(ids) < len(outputs) or any(part.min() == _INDEX for part in ids):
            raise InputError("Every output of the model must be floats that torch computes from its input.")
        _check_other_batch(outputs, outputs_of(model(torch.stack([sample] * 3))))
        for work in tracer.graph.deferred:
            work()
    return Trace(tracer.graph, ids)


def _check_other_batch(traced: list[Tensor], others: list[Tensor]) -> None:
    """The trace cannot see Python's own branches and sums, so try a batch of another size."""
    for first, second in zip(traced, others, strict=True):
        if not first.isfinite().all():
            raise InputError("The model's output holds NaN or infinity, so there is no bound.")
        if first.shape[:1] != (2,) or second.shape != (3, *first.shape[1:]):
            raise InputError(f"An output must have a row for each sample, but 2 gave {list(first.shape)}.")
        if not (first[:1] - second).abs().max() <= torch.finfo(first.dtype).eps ** 0.5 * first.abs().max():
            raise InputError(
                "The model's output for one input changes with the batch, or from call to call, "
                "so a trace says nothing about it."
            )


class _Refusal(Exception):
    """Carries an operation's name, why it has no bound, and the objects whose methods were running."""


def _explain(refusal: _Refusal, model: nn.Module) -> str:
    operation, reason, callers = refusal.args
    names = {
        id(module): f"{type(module).__name__} {name!r}" for name, module in model.named_modules() if name
    }
    place = next((names[caller] for caller in callers if caller in names), type(model).__name__)
    return (
        f"No Lipschitz bound: {operation}, in {place}, {reason}. Use linear layers, convolutions, "
        "batch norm, pools, sums and activations of bounded slope."
    )


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.storages = Graph(), WeakIdKeyDictionary()
        self.refusal: _Refusal | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__ if func.namespace == "aten" else func.name()
        try:
            return self._run(name, func, args, kwargs or {})
        except Unbounded as error:
            raise self.refuse(name, error.args[0]) from None

    def refuse(self, operation: str, reason: str) -> _Refusal:
        callers = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None)]
        self.refusal = self.refusal or _Refusal(operation.strip("_"), reason, callers)
        return self.refusal

    def read(self, tensor: Tensor) -> Tensor | None:
        """Return a view of the tensor's ids, or None if its storage has never depended on the input."""
        known = self.storages.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        if known is None:
            return None
        ids, dtype = known
        if dtype != tensor.dtype:
            raise Unbounded("reads a tensor's bits as another type")
        return ids.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def write(self, tensor: Tensor, ids: Tensor | int) -> None:
        if (storage := tensor.untyped_storage()) not in self.storages:
            count = storage.nbytes() // tensor.itemsize
            self.storages[storage] = torch.zeros(count, dtype=torch.long, device="cpu"), tensor.dtype
        self.read(tensor)[...] = ids  # type: ignore[index]

    def _run(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [part for part in tree_leaves((args, kwargs)) if isinstance(part, Tensor)]
        # Autograd splits composite operations for us, but inference mode passes it by.
        if torch.is_inference_mode_enabled() or any(tensor.is_inference() for tensor in tensors):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise Unbounded("draws random numbers even in evaluation mode")
        free = func.is_view or name in _ALIASES or name in _READ_ONLY_A_SHAPE
        if free or all(self.read(tensor) is None for tensor in tensors):
            return func(*args, **kwargs)
        if name in _READ_VALUES:
            raise Unbounded("reads a value that depends on the input into Python, as a branch on data does")
        rule = _RULES.get(name.removesuffix("_"))
        if rule is None or any(part.is_out for part in func._schema.arguments):
            raise Unbounded("has no known bound")
        arguments = {part.name: part.default_value for part in func._schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        arguments = tree_map_only(Tensor, lambda part: self._operand(part, name.endswith("_")), arguments)
        result = func(*args, **kwargs)
        output, *extras = tree_leaves(result)
        if not output.is_floating_point():
            raise Unbounded(f"turns floats into {output.dtype}")
        depends = any(isinstance(part, Traced) for part in tree_leaves(arguments, _is_traced))
        self.write(
            output, rule(Call(self.graph, func, arguments, output)) if depends and output.numel() else 0
        )
        for extra in extras:
            self.write(extra, _INDEX)
        return result

    def _operand(self, tensor: Tensor, in_place: bool) -> Traced | Tensor:
        ids = self.read(tensor)
        values = tensor.clone() if in_place else tensor
        if ids is None or not ids.any():
            return values
        if ids.min() == _INDEX:
            raise Unbounded("takes indices that depend on the input")
        return Traced(ids.clone(memory_format=torch.contiguous_format), values)


def _is_traced(value: Any) -> bool:
    return isinstance(value, Traced)


class _Guard(TorchFunctionMode):
    """Catches the ways out of torch that are no ATen operation."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _LEAVE_TORCH and args[0].untyped_storage() in self.tracer.storages:
            raise self.tracer.refuse(name, "takes values that depend on the input out of torch")
        return func(*args, **(kwargs or {}))
