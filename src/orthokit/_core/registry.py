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


def lookup(registry: Mapping[str, str], name: str) -> Any:
    """Import and return the ``module:attribute`` that is registered under this name."""
    if name not in registry:
        raise InputError(f"Expected one of {', '.join(registry)}, not {name!r}.")
    return pkgutil.resolve_name(registry[name])
