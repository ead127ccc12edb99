"""Finding a model's layers, and telling whether a layer's ``weight`` is what it computes with."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from orthokit._core.errors import InputError
from orthokit._core.hardware import is_out_of_memory
from orthokit._core.isolation import device_of, in_mode, seeded
from orthokit.operators._geometry import LAYERS, Geometry, Layer

PRODUCTS = {
    "linear",
    "matmul",
    *(f"conv{transpose}{axes}d" for transpose in ("", "_transpose") for axes in (1, 2, 3)),
}


class AttentionInput(nn.Linear):
    """A view of an input projection of ``nn.MultiheadAttention``, which keeps it as a bare weight."""

    def __init__(self, attention: nn.MultiheadAttention, name: str) -> None:
        nn.Module.__init__(self)
        self.register_parameter("bias", None)
        self.source = attention, name + "_weight"

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return getattr(*self.source)


def named_layers(model: nn.Module) -> dict[str, Layer]:
    """Return the model's linear, convolutional and transposed layers, in the order of their definition."""
    check_materialised(model)
    layers: dict[str, Layer] = {}
    for name, module in model.named_modules():
        if isinstance(module, LAYERS):
            layers[name] = module
        elif isinstance(module, nn.MultiheadAttention):
            for part in ("q_proj", "k_proj", "v_proj") if module.in_proj_weight is None else ("in_proj",):
                layers[f"{name}.{part}".lstrip(".")] = AttentionInput(module, part)
    return layers


def stored_weight(layer: Layer) -> nn.Parameter | None:
    """Return the layer's weight if it is a parameter, and None if it is computed from others."""
    weight = layer._parameters.get("weight")  # Several times quicker than a module's attribute.
    if weight is None and not parametrize.is_parametrized(layer, "weight"):
        return layer.weight if isinstance(layer.weight, nn.Parameter) else None
    return weight if isinstance(weight, nn.Parameter) else None


def weight_parameters(layer: Layer) -> list[nn.Parameter]:
    """Return the trainable parameters that the layer's weight is made of."""
    sources = [stored_weight(layer)]
    if parametrize.is_parametrized(layer, "weight"):
        sources = list(layer.get_submodule("parametrizations.weight").parameters())
    return [parameter for parameter in sources if parameter is not None and parameter.requires_grad]


def embedding_weights(model: nn.Module) -> set[Tensor]:
    """Return the weights of the model's embeddings, to which an output layer may be tied."""
    return {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}


def check_materialised(model: nn.Module) -> None:
    """Raise if a lazy layer does not know its shape yet."""
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            raise InputError(
                f"{name} belongs to a lazy layer and has no shape yet. Run a batch through the model first."
            )


def check_weights(model: nn.Module, *, finite: bool = True) -> None:
    """Raise if a layer is lazy, empty or on the meta device, or with ``finite`` if a weight is not finite."""
    check_materialised(model)
    in_layers = {
        parameter for part in model.modules() if isinstance(part, LAYERS) for parameter in part.parameters()
    }
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InputError(f"{name} is on the meta device and has no values. Load or initialise it first.")
        # Other parameters may be empty placeholders, or masks that hold infinities.
        in_layer = parameter in in_layers
        if in_layer and not parameter.numel():
            raise InputError(f"{name} is empty, with shape {list(parameter.shape)}. Remove its layer.")
        if finite and (~parameter.isfinite() if in_layer else parameter.isnan()).any():
            raise InputError(f"{name} holds NaN or infinity. Load an earlier checkpoint, or initialise it.")


def weight_problem(layer: Layer) -> str | None:
    """Return why ``layer.weight`` is not the tensor that the layer computes with, or None if it is."""
    if stored_weight(layer) is None and not parametrize.is_parametrized(layer, "weight"):
        return "a hook recomputes its weight; use torch.nn.utils.parametrizations instead"
    if (weight := stored_weight(layer)) is not None and not weight.numel():
        return "its weight is empty"
    base = next(kind for kind in LAYERS if isinstance(layer, kind))
    methods = [name for name in ("forward", "_conv_forward") if hasattr(base, name)]
    if all(getattr(type(layer), name) is getattr(base, name) for name in methods):
        return None
    return None if _multiplies_by_weight(layer) else "its forward pass does not use its weight as it is"


def checked_geometry(layer: Any) -> Geometry:
    """Return the geometry of a layer that can be measured by its weight, and raise for any other."""
    check_weights(layer, finite=False)
    with in_mode(layer, training=False):  # Reading a spectral norm's weight would otherwise step it.
        geometry = Geometry.of(layer)
    if problem := weight_problem(layer):
        raise InputError(f"Cannot measure this {type(layer).__name__}: {problem}.")
    return geometry


def _multiplies_by_weight(layer: Layer) -> bool:
    """Watch a layer with its own forward pass, which may only add padding or may standardise the weight."""
    if isinstance(layer, nn.Linear):
        shape = [layer.in_features]
    else:
        extent = (size * step for size, step in zip(layer.kernel_size, layer.dilation, strict=True))
        shape = [layer.in_channels, *extent]
    with torch.no_grad(), in_mode(layer, training=False), seeded(0, device_of(layer)), parametrize.cached():
        weight = layer.weight
        example = torch.zeros(2, *shape, dtype=weight.dtype, device=weight.device)
        try:
            with _ProductWatcher() as watcher:
                layer.forward(example)
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return False  # It takes other input than its base class does.
        return len(watcher.weights) == 1 and (
            weight.is_meta or torch.equal(watcher.weights[0].to(weight), weight)
        )


class _ProductWatcher(TorchFunctionMode):
    """Record the weight of every product made inside this context."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in PRODUCTS:
            self.weights.append(args[1] if len(args) > 1 else kwargs["weight"])
        return func(*args, **(kwargs or {}))
