"""Convolution orthogonality, and the kernel penalties that it is compared with."""

from orthokit.penalties._autograd import orthogonality_error
from orthokit.penalties._penalty import DEFAULT_STRENGTHS, OrthogonalityPenalty
from orthokit.penalties._report import LayerReport, PenaltyReport

__all__ = ["DEFAULT_STRENGTHS", "LayerReport", "OrthogonalityPenalty", "PenaltyReport", "orthogonality_error"]
