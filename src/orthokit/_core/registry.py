"""The methods that can be chosen by name. Each is imported on first use, so listing them needs no torch."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from orthokit._core.errors import InputError

PENALTIES = {
    "conv": "orthokit.penalties._fourier:conv",
    "kernel": "orthokit.penalties._fourier:kernel",
    "coherence": "orthokit.penalties._rivals:coherence",
    "srip": "orthokit.penalties._rivals:srip",
    "spectral": "orthokit.penalties._rivals:spectral",
}
"""Each is a ``PenaltyKind``."""
HEADS = {
    "linear": "orthokit.heads._kinds:LinearKind",
    "code": "orthokit.heads._kinds:CodeKind",
    "ocl": "orthokit.heads._kinds:OCLKind",
    "osl": "orthokit.heads._kinds:OSLKind",
}
"""Each is ``LinearKind`` or a subclass."""
INITIALISERS = {
    "data": "orthokit.init:from_data_",
    "sup-walsh": "orthokit.init:sup_walsh_",
    "orthogonal": "orthokit.init:orthogonal_",
    "lsuv": "orthokit.init:lsuv_",
}
"""Each takes the model and ``seed``, and ``data`` and ``progress`` if it names them."""


def lookup(registry: Mapping[str, str], name: str) -> Any:
    """Import and return the ``module:attribute`` that is registered under this name."""
    if name not in registry:
        raise InputError(f"Expected one of {', '.join(registry)}, not {name!r}.")
    return pkgutil.resolve_name(registry[name])
