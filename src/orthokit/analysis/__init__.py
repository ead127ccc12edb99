"""Measurements of a model: its layers' spectra, its latents, and how it stands up to use."""

from orthokit._core.batches import batches_of as batches_of
from orthokit.analysis._attack import Attack, simba
from orthokit.analysis._dissection import Dissection, dissect
from orthokit.analysis._frechet import frechet_distance
from orthokit.analysis._layers import LayerSummary, filter_similarity, layer_inputs, summarise_layers
from orthokit.analysis._norm import operator_norm
from orthokit.analysis._pgd import pgd_attack
from orthokit.analysis._redundancy import channel_correlations, mean_off_diagonal
from orthokit.analysis._retrieval import Retrieval, retrieval
from orthokit.analysis._separation import Separation, class_separation
from orthokit.analysis._spectrum import singular_values
from orthokit.analysis._survey import Survey, survey
from orthokit.analysis._tsne import principal_components as principal_components
from orthokit.analysis._tsne import tsne as tsne

# Other names above are shared with higher packages, and are not public.
__all__ = [
    "Attack",
    "Dissection",
    "LayerSummary",
    "Retrieval",
    "Separation",
    "Survey",
    "channel_correlations",
    "class_separation",
    "dissect",
    "filter_similarity",
    "frechet_distance",
    "layer_inputs",
    "mean_off_diagonal",
    "operator_norm",
    "pgd_attack",
    "retrieval",
    "simba",
    "singular_values",
    "summarise_layers",
    "survey",
]
