"""Which of a model's layers the penalty takes, and why it leaves the others."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from orthokit._core.errors import InputError
from orthokit.operators import (
    CONVOLUTIONS,
    Geometry,
    Layer,
    embedding_weights,
    layer_roles,
    named_layers,
    weight_parameters,
    weight_problem,
)

Rule = str | type[nn.Module] | nn.Module | Callable[[str, nn.Module], bool]
Selection = Rule | Iterable[Rule]

# Wrappers put these in every name, and a pattern should match with or without them.
_WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod)\.)+")


def select(
    model: nn.Module, selection: Selection, example: Any = None
) -> list[tuple[str, Layer, str | None]]:
    """Return each layer's name, the layer, and the reason to skip it, or None to take it."""
    layers = named_layers(model)
    if selection == "auto":
        unwanted = _skipped_by_default(model, layers, example)
    else:
        wanted = layers.keys() if selection == "all" else _matching(layers, selection)
        unwanted = {name: "not selected" for name in layers if name not in wanted}
    owners: dict[tuple[int, ...], str] = {}
    rows = []
    for name, layer in layers.items():
        reason = unwanted.get(name) or _obstacle(name, layer)
        if reason is None:
            owner = owners.setdefault(tuple(map(id, weight_parameters(layer))), name)
            reason = None if owner == name else f"shares its weight with {owner}"
        rows.append((name, layer, reason))
    if all(reason for _, _, reason in rows):
        reasons = "; ".join(sorted({reason for _, _, reason in rows if reason}))
        raise InputError(
            f"layers={selection!r} leaves nothing to penalise ({reasons or 'no Linear or Conv layer'}). "
            'Use layers="all", or name layers with trainable weights.'
        )
    return rows


def _obstacle(name: str, layer: Layer) -> str | None:
    if re.search(r"(^|\.)(lora_\w+|base_layer)(\.|$)", name):
        return "part of a low-rank adapter, not the weight that the model applies"
    return weight_problem(layer) or (None if weight_parameters(layer) else "frozen")


def _matching(layers: dict[str, Layer], selection: Selection) -> set[str]:
    single = isinstance(selection, str | nn.Module) or not isinstance(selection, Iterable)
    names: set[str] = set()
    for rule in [selection] if single else selection:  # type: ignore[union-attr]
        found = {name for name, layer in layers.items() if _matches(rule, name, layer)}  # type: ignore[arg-type]
        # A type is often listed in case it occurs, but a name that matches nothing is a slip.
        if not found and isinstance(rule, str):
            raise InputError(f"No layer matches {rule!r}. The names begin {list(layers)[:5]}.")
        names |= found
    return names


def _matches(rule: Rule, name: str, layer: Layer) -> bool:
    if isinstance(rule, str):
        spellings = (name, _WRAPPERS.sub("", name))
        return any(fnmatchcase(text, rule) or fnmatchcase(text, rule + ".*") for text in spellings)
    if isinstance(rule, type):
        return isinstance(layer, rule)
    if isinstance(rule, nn.Module):
        return not set(rule.parameters()).isdisjoint(weight_parameters(layer))
    return rule(name, layer)


def _skipped_by_default(model: nn.Module, layers: dict[str, Layer], example: Any) -> dict[str, str]:
    embeddings, roles = embedding_weights(model), layer_roles(model, example)
    reasons, ends = {}, {}
    for name, layer in layers.items():
        if Geometry.of(layer).is_depthwise:
            reasons[name] = "depthwise: its only orthogonal filter at stride 1 is a single tap"
        elif not embeddings.isdisjoint(layer.parameters()):
            reasons[name] = "shares its weight with an embedding"
        # The data and the loss should set the scale of the two ends.
        elif roles.get(layer) == "head":
            ends[name] = "an output layer"
        elif roles.get(layer) == "stem" and isinstance(layer, CONVOLUTIONS):
            ends[name] = "the stem"
    # A model that is nothing but its two ends is still meant to be penalised.
    return reasons | ends if len(reasons | ends) < len(layers) else reasons
