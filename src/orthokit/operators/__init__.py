"""A layer as a linear operator. Stride, groups and dilation are handled here, once."""

from orthokit.operators._geometry import CONVOLUTIONS, LAYERS, Geometry, Layer
from orthokit.operators._layers import (
    check_materialised,
    embedding_weights,
    named_layers,
    stored_weight,
    weight_parameters,
    weight_problem,
)
from orthokit.operators._response import from_taps, half_spectrum, to_taps

__all__ = [
    "CONVOLUTIONS",
    "LAYERS",
    "Geometry",
    "Layer",
    "check_materialised",
    "embedding_weights",
    "from_taps",
    "half_spectrum",
    "named_layers",
    "stored_weight",
    "to_taps",
    "weight_parameters",
    "weight_problem",
]
