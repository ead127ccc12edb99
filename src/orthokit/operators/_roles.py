"""Which of a model's layers is its stem, and which are its heads."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from orthokit._core.isolation import device_of, observable
from orthokit.operators._example import NoExample, with_guessed_example
from orthokit.operators._geometry import LAYERS
from orthokit.operators._layers import check_materialised
from orthokit.operators._trace import HeadModule, sources, trace

Role = Literal["stem", "hidden", "head"]
_Ends = tuple[nn.Module | None, set[nn.Module]]


def layer_roles(model: nn.Module, example: Any = None) -> dict[nn.Module, Role]:
    """Return the role of each Linear, Conv and ConvTranspose layer, and of each code or OSL head.

    The stem is the layer that runs first, unless an embedding runs before it. A head is a layer whose
    result reaches the model's output and no other layer; a code head's projection is one too.

    The model is run on ``example``, or on a small guessed input, and is left as it was. If no input can
    be guessed, or the model is sharded, the order of definition stands in for the order of running.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    >>> list(layer_roles(model).values())
    ['stem', 'hidden', 'head']
    """
    check_materialised(model)
    model = _unwrapped(model)
    stem, heads = _ends_as_defined(model)
    with observable(), contextlib.suppress(NoExample):
        if _can_run(model) and example is None:
            traced = with_guessed_example(model, lambda x: _ends_as_run(model, x), smallest_first=True)
            stem, heads = traced or (stem, heads)
        elif _can_run(model):
            example = example.to(device_of(model)) if isinstance(example, Tensor) else example
            stem, heads = _ends_as_run(model, example) or (stem, heads)
    heads |= {part for head in model.modules() if isinstance(head, HeadModule) for part in head.modules()}
    return {
        module: "head" if module in heads else "stem" if module is stem else "hidden"
        for module in model.modules()
        if isinstance(module, (*LAYERS, HeadModule))
    }


def _unwrapped(model: nn.Module) -> nn.Module:
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    return model


def _can_run(model: nn.Module) -> bool:
    """A distributed forward pass waits for the other ranks, and then expects a backward pass."""
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel")
    return not any(type(module).__name__ in wrappers for module in model.modules()) and not any(
        parameter.is_meta or hasattr(parameter, "full_tensor") for parameter in model.parameters()
    )


def _ends_as_run(model: nn.Module, example: Any) -> _Ends | None:
    first, heads = None, set()
    for training in (False, True):  # Auxiliary heads run only in training.
        calls, output = trace(model, example, training=training)
        last = sources(_tensors_in(output)) - sources(call.input for call in calls)
        heads |= {call.module for call in calls if call.output in last}
        first = calls[0].module if calls else first
    return (first, heads) if heads else None


def _ends_as_defined(model: nn.Module) -> _Ends:
    kinds = (*LAYERS, HeadModule, nn.Embedding, nn.MultiheadAttention)
    modules = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    layers = {name: module for name, module in modules.items() if isinstance(module, LAYERS)}
    first, heads = next(iter(modules.values()), None), set[nn.Module]()
    if layers and not any(isinstance(module, HeadModule) for module in modules.values()):
        last = next(reversed(layers.values()))
        named = [layer for name, layer in layers.items() if re.search("aux|head|classifier", name.lower())]
        heads = {last, *(layer for layer in named if _width(layer) == _width(last))}
    return first, heads


def _width(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping | tuple | list):
        parts = output.values() if isinstance(output, Mapping) else output
        return [tensor for part in parts for tensor in _tensors_in(part)]
    output = getattr(output, "logits", output)
    return [output] if isinstance(output, Tensor) else []
