"""Keeping ordinary layers orthogonal or of unit norm, and making trained ones so."""

from orthokit.constraints._constraint import OrthogonalConstraint
from orthokit.constraints._orthogonalize import orthogonalize_
from orthokit.constraints._spectral_norm import spectral_norm
