"""Keeping ordinary layers orthogonal, and making trained ones so."""

from orthokit.constraints._constraint import OrthogonalConstraint

__all__ = ["OrthogonalConstraint"]
