"""The Python objects that a user gives a run. No file of ours stores or names them."""

import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from orthokit._core.errors import InputError
from orthokit.config.options import Options
from orthokit.models import CUSTOM, Factory, load_object, model_factory, names_code

Callback = Callable[[dict[str, Any]], Any]


class UserCode(NamedTuple):
    """A network, a transform of each training batch, and functions that get each epoch's history row."""

    model: Factory | None = None
    transform: Callable[[Tensor], Tensor] | None = None
    callbacks: Sequence[Callback] = ()

    def transform_checksum(self) -> int:
        """Return a checksum of how the transform prints: a function's name, or torchvision's settings."""
        return zlib.crc32(re.sub(r" at 0x\w+", "", repr(self.transform)).encode())


def take_user_code(
    keywords: dict[str, Any], callbacks: Sequence[Callback] = ()
) -> tuple[dict[str, Any], UserCode]:
    """Return the keywords with ``custom`` in the place of a network or a transform, and those themselves."""
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(
            "callbacks must be a list of functions, each of which takes an epoch's row as a dict."
        )
    model, transform = keywords.get("model", Options.model), keywords.get("transform")
    factory = model_factory(model) if callable(model) or names_code(model) else None
    transform = load_object(str(transform)) if names_code(transform) else transform
    if transform not in (None, CUSTOM) and not callable(transform):
        raise InputError(f"--transform must be a function, or file.py:function, not {transform!r}.")
    user = UserCode(factory, transform if callable(transform) else None, callbacks)
    return keywords | {name: CUSTOM for name in ("model", "transform") if getattr(user, name)}, user


def require_user_code(options: Options, user: UserCode) -> None:
    """Raise if stored options speak of a network or a transform that has not been given again."""
    for name in ("model", "transform"):
        if getattr(options, name) == CUSTOM and getattr(user, name) is None:
            raise InputError(
                f"This run has your own {name}. Pass it again: --{name} file.py:function, or {name}=..."
            )
