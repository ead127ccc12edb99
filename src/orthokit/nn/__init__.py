"""Modules that lengthen no change of their input, to go between orthogonal layers."""

from orthokit.nn._centre import BatchCentre
from orthokit.nn._maxmin import MaxMin
from orthokit.nn._patches import Patchify

__all__ = ["BatchCentre", "MaxMin", "Patchify"]
