"""A model's parameters in groups, by the role of their layer."""

from typing import Any

from torch import Tensor, nn

from orthokit.operators import layer_roles

# At Muon's high learning rates, AdamW would soon undo a whitened stem and a fitted head.
_ENDS_MULTIPLIER, _LARGEST_HEAD_MULTIPLIER = 0.15, 2.0


def parameter_groups(model: nn.Module, weight_decay: float, example: Any = None) -> list[dict[str, Any]]:
    """Return Muon's groups: the stem and embeddings, the heads, the biases and norms, the hidden weights."""
    roles = layer_roles(model, example)
    owners: dict[Tensor, str] = {
        parameter: role for layer, role in roles.items() for parameter in layer.parameters()
    }
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            owners[module.weight] = "stem"
    stem, heads, vectors, hidden = ([] for _ in range(4))  # type: ignore[var-annotated]
    for parameter in model.parameters():
        role = owners.get(parameter, "hidden")
        if parameter.ndim <= 1:
            vectors.append(parameter)
        elif role == "head":
            heads.append(parameter)
        else:
            (hidden if role == "hidden" and mixes_channels(parameter) else stem).append(parameter)
    # Each class is in fewer batches when there are many, and so needs longer steps.
    classes = next((_outputs(layer) for layer, role in roles.items() if role == "head"), 1)
    multiplier = min(_LARGEST_HEAD_MULTIPLIER, _ENDS_MULTIPLIER * max(1, classes / 10) ** 0.5)
    head_decay = weight_decay * _ENDS_MULTIPLIER / multiplier
    return [
        {"params": stem, "use_muon": False, "lr_multiplier": _ENDS_MULTIPLIER},
        {"params": heads, "use_muon": False, "lr_multiplier": multiplier, "weight_decay": head_decay},
        {"params": vectors, "use_muon": False, "weight_decay": 0.0},
        {"params": hidden, "use_muon": True},
    ]


def mixes_channels(parameter: Tensor) -> bool:
    """Return whether a parameter is a matrix or kernel with several inputs and outputs."""
    return parameter.ndim > 1 and min(parameter.shape[:2]) > 1


def _outputs(head: Any) -> int:
    return head.out_features if hasattr(head, "out_features") else head.out_channels
