"""A layer as a linear operator, with its stride, groups and dilation, and its role in a model."""

from orthokit.operators._action import Action, Size, check_memory, dense_matrix
from orthokit.operators._example import with_guessed_example
from orthokit.operators._forward import has_own_forward
from orthokit.operators._geometry import CONVOLUTIONS, LAYERS, Geometry, Layer
from orthokit.operators._layers import (
    check_materialised,
    check_weights,
    checked_geometry,
    embedding_weights,
    named_layers,
    stored_weight,
    weight_parameters,
    weight_problem,
)
from orthokit.operators._response import dft_rows, distinct_frequencies, from_taps, half_spectrum, to_taps
from orthokit.operators._roles import Role, layer_roles
from orthokit.operators._trace import Classifier, HeadModule, find_classifiers, pool_features, run, scores_of
