"""The methods that options can name, each as ``module:attribute``, so that listing them needs no torch."""

import pkgutil
from collections.abc import Mapping
from typing import Any

HEADS = {
    "linear": "orthokit.heads._kinds:LinearKind",
    "code": "orthokit.heads._kinds:CodeKind",
    "ocl": "orthokit.heads._kinds:OCLKind",
    "osl": "orthokit.heads._kinds:OSLKind",
}
INITIALISERS = {
    "data": "orthokit.init:from_data_",
    "sup-walsh": "orthokit.init:sup_walsh_",
    "orthogonal": "orthokit.init:orthogonal_",
    "lsuv": "orthokit.init:lsuv_",
}


def lookup(registry: Mapping[str, str], name: str) -> Any:
    """Import the method that is registered under a name."""
    return pkgutil.resolve_name(registry[name])
