"""Sequence families, and the choice of one code for each class."""

from orthokit.codes._codebook import choose_family, codebook, default_length
from orthokit.codes._hadamard import hadamard, walsh
from orthokit.codes._output import preview, save
from orthokit.codes._quality import Quality, quality
from orthokit.codes._sequences import barker, zadoff_chu
from orthokit.codes._shift_register import gold, kasami, m_sequence
from orthokit.codes._spherical import simplex

__all__ = [
    "Quality",
    "barker",
    "choose_family",
    "codebook",
    "default_length",
    "gold",
    "hadamard",
    "kasami",
    "m_sequence",
    "preview",
    "quality",
    "save",
    "simplex",
    "walsh",
    "zadoff_chu",
]
