"""Sequences from linear feedback shift registers: m-sequences, and the Gold and Kasami sets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit.codes._limits import check_size


def m_sequence(
    degree: int, *, taps: Sequence[int] | None = None, state: Sequence[int] | None = None
) -> Tensor:
    """Return a maximal-length sequence of ``2**degree - 1`` chips, with bit 1 as +1.

    The bits start with ``state`` (all ones by default) and continue as
    ``a[t + degree] = a[t] ⊕ a[t + tap] ⊕ ...``. The default taps are SciPy's.
    The sequence has inner product -1 with each of its rotations.

    >>> m_sequence(3).tolist()
    [1.0, 1.0, 1.0, -1.0, 1.0, -1.0, -1.0]
    """
    from scipy.signal import max_len_seq  # Slow to import, and the default codebooks do without it.

    if degree < 2:
        raise InputError(f"An m-sequence needs a degree of at least 2, not {degree}.")
    length = 2**degree - 1
    check_size(1, length)
    bits, final_state = max_len_seq(degree, state=state, taps=taps)
    if int(bits.sum()) != 2 ** (degree - 1) or (final_state != bits[:degree]).any():
        raise InputError(f"Taps {taps} give no maximal sequence of degree {degree}. Leave taps unset.")
    return torch.from_numpy(bits).float() * 2 - 1


def gold(degree: int, *, pair: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """Return a Gold set: ``2**degree + 1`` codes of length ``2**degree - 1``, one in each row.

    The rows are a preferred pair of m-sequences ``u`` and ``v``, then ``u`` xor ``v`` delayed by
    0, 1, 2, ... chips. Periodic correlations are -1, ``-t`` or ``t - 2``, where
    ``t = 2**(degree // 2 + 1) + 1``. Give ``pair`` to use a standard's own two sequences.

    >>> codes = gold(5)
    >>> (codes @ codes.T).unique().tolist()
    [-9.0, -1.0, 7.0, 31.0]
    """
    check_size(2**degree + 1, 2**degree - 1)
    first, second = pair or preferred_pair(degree)
    return torch.cat([first[None], second[None], xor(first, rotations(second))])


def kasami(degree: int, *, large: bool = False, base: Tensor | None = None) -> Tensor:
    """Return a Kasami set, one ±1 code of length ``2**degree - 1`` in each row.

    The small set has ``q = 2**(degree // 2)`` codes. Any two have inner product
    ``-(q + 1)``, so they form a regular simplex. The large set, for degrees 6, 10, 14, ...,
    has ``q * (q**2 + 1)``. Give ``base`` to build on another m-sequence.

    >>> codes = kasami(4)
    >>> (codes @ codes.T)[0].tolist()
    [15.0, -5.0, -5.0, -5.0]
    """
    if degree < 2 or degree % 2:
        raise InputError(f"Kasami sets have an even degree of at least 2, not {degree}.")
    q = 2 ** (degree // 2)
    check_size(q * (q**2 + 1) if large else q, q**2 - 1)
    base = m_sequence(degree) if base is None else base
    # At some phases the decimated sequence is all zeros, and every code would be the same.
    base = base.roll(-int(base.argmax()))
    short = rotations(decimate(base, q + 1), q - 1)
    members = gold(degree, pair=preferred_pair(degree, base)) if large else base[None]
    return torch.cat([members, xor(members, short[:, None]).flatten(0, 1)])


def preferred_pair(degree: int, base: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return two m-sequences whose cross-correlation takes three small values."""
    if not has_preferred_pair(degree):
        raise InputError(
            f"No Gold set or large Kasami set has degree {degree}. "
            "Use a degree of at least 3 that 4 does not divide."
        )
    base = m_sequence(degree) if base is None else base
    return base, decimate(base, 2 ** (degree // 2 + 1) + 1)


def has_preferred_pair(degree: int) -> bool:
    """Return whether Gold codes of this degree exist."""
    return degree >= 3 and degree % 4 != 0


def decimate(sequence: Tensor, step: int) -> Tensor:
    """Return every ``step``-th chip of the periodic sequence, for one full length."""
    return sequence[torch.arange(len(sequence)) * step % len(sequence)]


def rotations(sequence: Tensor, delays: int | Tensor | None = None) -> Tensor:
    """Return the sequence rotated right by each delay: those given, the first few, or all."""
    length = len(sequence)
    if not isinstance(delays, Tensor):
        delays = torch.arange(delays or length)
    return sequence.repeat(2).unfold(0, length, 1).index_select(0, length - delays)


def xor(first: Tensor, second: Tensor) -> Tensor:
    """Return the xor of two sequences that write bit 1 as +1 and bit 0 as -1."""
    return (first * second).neg_()
