"""Convolution orthogonality, and the kernel penalties that it is compared with."""

from orthokit.penalties._autograd import orthogonality_error
from orthokit.penalties._fourier import fourier_errors
from orthokit.penalties._optimizer import parameter_ids
from orthokit.penalties._penalty import DEFAULT_STRENGTHS, OrthogonalityPenalty
from orthokit.penalties._report import LayerReport, PenaltyReport
from orthokit.penalties._selection import Selection, select

__all__ = [
    "DEFAULT_STRENGTHS",
    "LayerReport",
    "OrthogonalityPenalty",
    "PenaltyReport",
    "Selection",
    "fourier_errors",
    "orthogonality_error",
    "parameter_ids",
    "select",
]
