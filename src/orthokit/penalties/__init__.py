"""Convolution orthogonality, and the kernel penalties that it is compared with."""

from orthokit._core.registry import PENALTIES
from orthokit.penalties._autograd import orthogonality_error
from orthokit.penalties._fourier import fourier_errors
from orthokit.penalties._kind import PenaltyKind, matrix_penalty, penalty_kind
from orthokit.penalties._optimizer import in_nested_step, parameter_ids, unwrap_optimizer
from orthokit.penalties._penalty import OrthogonalityPenalty
from orthokit.penalties._report import LayerReport, PenaltyReport
from orthokit.penalties._selection import Selection, select
from orthokit.penalties._toom_cook import suits_toom_cook, toom_cook_errors

DEFAULT_STRENGTHS = {name: penalty_kind(name).default_strength for name in PENALTIES}
