"""Single sequences with a sharp autocorrelation: Barker and Zadoff-Chu."""

import math

import torch
from torch import Tensor

from orthokit._core.errors import InputError

_BARKER = {2: "+-", 3: "++-", 4: "++-+", 5: "+++-+", 7: "+++--+-", 11: "+++---+--+-", 13: "+++++--++-+-+"}


def barker(length: int) -> Tensor:
    """Return the Barker sequence of this length. No aperiodic sidelobe exceeds 1 in size.

    >>> barker(5).tolist()
    [1.0, 1.0, 1.0, -1.0, 1.0]
    """
    if length not in _BARKER:
        raise InputError(f"No Barker sequence has length {length}. The lengths are {list(_BARKER)}.")
    return torch.tensor([1.0 if chip == "+" else -1.0 for chip in _BARKER[length]])


def zadoff_chu(length: int, root: int) -> Tensor:
    """Return ``x[t] = exp(-iπ·root·t·(t + length % 2) / length)``, in complex128.

    It is orthogonal to each of its rotations. ``torch.view_as_real(x).flatten()`` is a real code.

    >>> x = zadoff_chu(7, 3)
    >>> bool(torch.vdot(x, x.roll(2)).abs() < 1e-12)
    True
    """
    if length < 1 or math.gcd(length, root) != 1:
        raise InputError(f"The root must share no factor with a positive length, unlike {root} and {length}.")
    time = torch.arange(length)
    # Reducing in integers keeps the phase exact for long sequences.
    phase = time * (time + length % 2) % (2 * length) * (root % (2 * length)) % (2 * length)
    return torch.exp(-1j * math.pi / length * phase.double())
