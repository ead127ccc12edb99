"""A layer as a linear operator. Stride, groups and dilation are handled here, once."""

from orthokit.operators._action import Action, Size, check_memory, dense_matrix
from orthokit.operators._geometry import CONVOLUTIONS, LAYERS, Geometry, Layer
from orthokit.operators._layers import (
    check_materialised,
    checked_geometry,
    embedding_weights,
    named_layers,
    stored_weight,
    weight_parameters,
    weight_problem,
)
from orthokit.operators._response import dft_rows, distinct_frequencies, from_taps, half_spectrum, to_taps

__all__ = [
    "CONVOLUTIONS",
    "LAYERS",
    "Action",
    "Geometry",
    "Layer",
    "Size",
    "check_materialised",
    "check_memory",
    "checked_geometry",
    "dense_matrix",
    "dft_rows",
    "distinct_frequencies",
    "embedding_weights",
    "from_taps",
    "half_spectrum",
    "named_layers",
    "stored_weight",
    "to_taps",
    "weight_parameters",
    "weight_problem",
]
