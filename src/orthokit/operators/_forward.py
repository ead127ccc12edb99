"""Telling torch's own layers from subclasses, which may pad in any way."""

from itertools import takewhile

from torch import nn

from orthokit.operators._geometry import LAYERS


def has_own_forward(layer: nn.Module) -> bool:
    """Return whether the layer, or a class between it and torch's, replaces the forward pass."""
    subclasses = takewhile(lambda kind: kind not in LAYERS, type(layer).__mro__)
    return any({"forward", "_conv_forward"} & vars(owner).keys() for owner in (layer, *subclasses))
