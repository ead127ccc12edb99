"""Orthogonality for PyTorch models: class codes, layer penalties and initialisers.

Names are imported on first use, so that you wait only for the parts that you call.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orthokit import analysis, codes, init, report
    from orthokit._core.errors import InputError
    from orthokit.analysis import operator_norm, singular_values
    from orthokit.codes import codebook
    from orthokit.heads import (
        CodeEnsemble,
        CodeHead,
        CodeLoss,
        OSLHead,
        attach_code_head,
        attach_osl_head,
        to_linear,
    )
    from orthokit.operators import dense_matrix
    from orthokit.papers.reproduction import reproduce
    from orthokit.penalties import OrthogonalityPenalty, orthogonality_error
    from orthokit.training._statistics import Difference, paired_difference
    from orthokit.training.classifier import Classifier, Prediction, evaluate, export, load, predict
    from orthokit.training.comparison import Comparison, compare
    from orthokit.training.inspection import inspect
    from orthokit.training.options import Options
    from orthokit.training.runs import Run, train

__all__ = [
    "Classifier",
    "CodeEnsemble",
    "CodeHead",
    "CodeLoss",
    "Comparison",
    "Difference",
    "InputError",
    "OSLHead",
    "Options",
    "OrthogonalityPenalty",
    "Prediction",
    "Run",
    "analysis",
    "attach_code_head",
    "attach_osl_head",
    "codebook",
    "codes",
    "compare",
    "dense_matrix",
    "evaluate",
    "export",
    "init",
    "inspect",
    "load",
    "operator_norm",
    "orthogonality_error",
    "paired_difference",
    "predict",
    "report",
    "reproduce",
    "singular_values",
    "to_linear",
    "train",
]

_SUBPACKAGES = ("analysis", "codes", "init", "report")
# Searched in order, from the lightest to import to the heaviest.
_HOMES = (
    *(
        "_core.errors",
        "training.options",
        "training._statistics",
        "codes",
        "operators",
        "heads",
        "penalties",
        "analysis",
    ),
    *(
        "training.classifier",
        "training.inspection",
        "training.runs",
        "training.comparison",
        "papers.reproduction",
    ),
)

if not TYPE_CHECKING:  # Otherwise a checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"orthokit.{name}")
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f"orthokit.{home}"), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'orthokit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
