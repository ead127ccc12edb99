"""Hadamard matrices, as Kronecker products of Sylvester's and Paley's, and their Walsh ordering."""

import functools
import itertools
import math

import torch
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit.codes._limits import check_size


def hadamard(order: int) -> Tensor:
    """Return a ±1 matrix with ``H @ H.T == order * I``, whose first row is all ones.

    Powers of two give Sylvester's matrix. Most other multiples of 4 exist; 92 is the first that does not.

    >>> matrix = hadamard(12)
    >>> torch.equal(matrix @ matrix.T, 12 * torch.eye(12))
    True
    """
    check_size(order, order)
    if not has_hadamard(order):
        larger = next(filter(has_hadamard, itertools.count(max(order, 1))))
        raise InputError(f"orthokit builds no Hadamard matrix of order {order}. The next order is {larger}.")
    return hadamard_rows(order, torch.arange(order))


def walsh(order: int) -> Tensor:
    """Return Sylvester's matrix, ordered so that row ``n`` changes sign ``n`` times.

    >>> (walsh(8).diff() != 0).sum(1).tolist()
    [0, 1, 2, 3, 4, 5, 6, 7]
    """
    if order < 1 or order.bit_count() != 1:
        raise InputError(f"A Walsh matrix's order is a power of two, not {order}. Use hadamard instead.")
    check_size(order, order)
    # Row n is Sylvester's row at the Gray code of n, with its bits reversed.
    bits, steps = torch.arange(order.bit_length() - 1), torch.arange(order)[:, None]
    return hadamard_rows(order, (((steps ^ steps >> 1) >> bits & 1) << bits.flip(0)).sum(1))


def has_hadamard(order: int) -> bool:
    """Return whether we can build a Hadamard matrix of this order."""
    return order > 0 and _factors(order) is not None


def hadamard_rows(order: int, rows: Tensor) -> Tensor:
    """Return ``hadamard(order)[rows]`` without building the other rows."""
    result = torch.ones(len(rows), 1)
    for factor in _factors(order) or ():
        block = _block_rows(factor, rows % factor) * _block_rows(factor, rows.new_zeros(1))
        result = (block[:, :, None] * result[:, None]).flatten(1)
        rows = rows // factor
    return result


@functools.cache
def _factors(order: int) -> tuple[int, ...] | None:
    """Split an order into those of the blocks below, with as many Sylvester doublings as possible."""
    if order <= 2:
        return (2,) * (order - 1)
    if order % 4:
        return None
    for factor in (2, *(n for n in range(4, math.isqrt(order) + 1, 4) if order % n == 0)):
        if (first := _factors(factor)) and (rest := _factors(order // factor)):
            return first + rest
    paley_two = order % 8 == 4 and _prime_power(order // 2 - 1)
    return (order,) if _prime_power(order - 1) or paley_two else None


def _block_rows(order: int, rows: Tensor) -> Tensor:
    if order == 2:
        return torch.tensor([[1.0, 1.0], [1.0, -1.0]])[rows]
    if _prime_power(order - 1):  # Paley I: an antisymmetric conference matrix plus the identity.
        conference = _conference_rows(order - 1, rows)
        return conference + (conference == 0)
    # Paley II: each entry of a symmetric conference matrix becomes a 2×2 block.
    conference = _conference_rows(order // 2 - 1, rows // 2)[:, :, None]
    sign_block = _block_rows(2, rows % 2)[:, None]
    zero_block = torch.tensor([[1.0, -1.0], [-1.0, -1.0]])[rows % 2, None]
    return torch.where(conference == 0, zero_block, conference * sign_block).flatten(1)


def _conference_rows(size: int, rows: Tensor) -> Tensor:
    """Return rows of the matrix χ(a - b) over the field of ``size`` elements, with its border."""
    prime, exponent = _prime_power(size) or (size, 1)
    character = _quadratic_character(prime, exponent)
    first, second = (rows[:, None] - 1) % size, torch.arange(size)
    places = [prime**place for place in range(exponent)]
    difference = sum((first // place - second // place) % prime * place for place in places)
    top = rows[:, None] == 0
    border = torch.where(top, 0.0, character[prime - 1])
    return torch.cat([border, torch.where(top, 1.0, character[difference])], 1)


def _quadratic_character(prime: int, exponent: int) -> Tensor:
    """Return +1 at the field's squares and -1 elsewhere. An element's base-``prime`` digits index it."""
    size, one = prime**exponent, [1] + [0] * (exponent - 1)
    # Look for a rule x**exponent = feedback(x) under which the powers of x visit every nonzero element.
    for feedback in itertools.product(range(1, prime), *[range(prime)] * (exponent - 1)):
        powers, digits = [1], one
        while (digits := _times_x(digits, feedback, prime)) != one:
            powers.append(sum(digit * prime**place for place, digit in enumerate(digits)))
        if len(powers) == size - 1:
            break
    character = torch.zeros(size)
    character[powers[::2]], character[powers[1::2]] = 1, -1
    return character


def _times_x(digits: list[int], feedback: tuple[int, ...], prime: int) -> list[int]:
    return [(low + digits[-1] * tap) % prime for low, tap in zip([0, *digits[:-1]], feedback, strict=True)]


def _prime_power(number: int) -> tuple[int, int] | None:
    prime = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
    exponent = round(math.log(number, prime))
    return (prime, exponent) if prime**exponent == number else None
