"""Each family as a source of codebooks: which shapes it serves, how well, and how to draw from it."""

import itertools
import math
from abc import ABC, abstractmethod

import torch
from torch import Generator, Tensor

from orthokit.codes import _spherical
from orthokit.codes._hadamard import hadamard_rows, has_hadamard
from orthokit.codes._limits import MOST_CHIPS
from orthokit.codes._quality import quality
from orthokit.codes._shift_register import has_preferred_pair, kasami, m_sequence, preferred_pair, rotations


class Family(ABC):
    """A way to make ``count`` distinct codes of one ``length``, each of norm ``sqrt(length)``."""

    @abstractmethod
    def capacity(self, length: int) -> int:
        """Return how many codes the family has at this length: 0 if it lacks the length."""

    @abstractmethod
    def cosine(self, count: int, length: int) -> float:
        """Return the largest cosine between two of ``count`` codes, or a close bound on it."""

    @abstractmethod
    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        """Return ``count`` codes, one in each row."""

    def is_binary(self, length: int) -> bool:
        """Return whether every chip is ±1."""
        return True

    def natural_length(self, count: int) -> int:
        """Return the length to use when none is asked for."""
        return next(2**n - 1 for n in itertools.count(2) if self.capacity(2**n - 1) >= count)


def _degree(length: int) -> int:
    """Return n where ``length == 2**n - 1``, or 0."""
    return length.bit_length() if length > 1 and (length + 1).bit_count() == 1 else 0


def _pick(count: int, among: int, generator: Generator) -> Tensor:
    return torch.randperm(among, generator=generator)[:count]


def _with_negatives(codes: Tensor, count: int) -> Tensor:
    return torch.cat([codes, -codes[: count - len(codes)]])


class Kasami(Family):
    """The small Kasami set."""

    def capacity(self, length: int) -> int:
        return math.isqrt(length + 1) if _degree(length) and _degree(length) % 2 == 0 else 0

    def cosine(self, count: int, length: int) -> float:
        return -1 / (self.capacity(length) - 1)

    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        return kasami(_degree(length))[_pick(count, self.capacity(length), generator)]


class LargeKasami(Family):
    """The large Kasami set."""

    def capacity(self, length: int) -> int:
        degree = _degree(length)
        return 2 ** (degree // 2) * (length + 2) if degree > 2 and degree % 4 == 2 else 0

    def cosine(self, count: int, length: int) -> float:
        return (2 * math.isqrt(length + 1) - 1) / length

    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        return kasami(_degree(length), large=True)[_pick(count, self.capacity(length), generator)]


class MSequence(Family):
    """The rotations of one m-sequence."""

    def capacity(self, length: int) -> int:
        return length if _degree(length) else 0

    def cosine(self, count: int, length: int) -> float:
        return -1 / length

    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        return rotations(m_sequence(_degree(length)), _pick(count, length, generator))


class Gold(Family):
    """Gold codes and their rotations, with a constant chip where it fits, rotated into any longer space."""

    def _degree(self, length: int) -> int:
        """Return the degree with the most codes that fit, which also has the smallest cosine."""
        return max(filter(has_preferred_pair, range((length + 1).bit_length())), default=0)

    def _chips(self, length: int) -> int:
        return min(length, 2 ** self._degree(length))

    def capacity(self, length: int) -> int:
        return (2 ** self._degree(length) - 1) ** 2

    def cosine(self, count: int, length: int) -> float:
        return 2 ** (self._degree(length) // 2 + 1) / self._chips(length)

    def is_binary(self, length: int) -> bool:
        return self._chips(length) == length

    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        first, second = preferred_pair(self._degree(length))
        period = len(first)
        # Code n rotates the first sequence by n // period chips, and the second by n % period.
        number = _pick(count, math.ceil(count / period) * period, generator)
        codes = torch.ones(count, self._chips(length))
        for block, numbers in zip(codes.split(4096), number.split(4096), strict=True):
            block[:, :period] = rotations(first, numbers // period) * rotations(second, numbers % period)
        return _spherical.embed(codes, length, generator)

    def natural_length(self, count: int) -> int:
        return super().natural_length(count) + 1


class Hadamard(Family):
    """Rows of a Hadamard matrix, and their negatives once the rows run out."""

    def capacity(self, length: int) -> int:
        return 2 * length if has_hadamard(length) else 0

    def cosine(self, count: int, length: int) -> float:
        return 0.0

    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        # The all-ones row comes last: it is the direction in which a bias or a ReLU pushes every latent.
        rows = torch.cat([_pick(count, length - 1, generator) + 1, torch.tensor([0])])
        return _with_negatives(hadamard_rows(length, rows[:count]), count)

    def natural_length(self, count: int) -> int:
        return next(filter(self.capacity, itertools.count(count + 1)))


class Walsh(Hadamard):
    """The same, from Sylvester's matrices alone."""

    def capacity(self, length: int) -> int:
        return 2 * length if length.bit_count() == 1 else 0


class RealFamily(Family):
    """A family of real-valued codes, which exists at every length."""

    def is_binary(self, length: int) -> bool:
        return False

    def natural_length(self, count: int) -> int:
        return count


class Simplex(RealFamily):
    """A regular simplex."""

    def capacity(self, length: int) -> int:
        return length + 1

    def cosine(self, count: int, length: int) -> float:
        return -1 / (count - 1)

    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        return _spherical.embed(_spherical.simplex(count), length, generator)


class Orthogonal(RealFamily):
    """A random orthogonal set, and its negatives once it runs out."""

    def capacity(self, length: int) -> int:
        return 2 * length

    def cosine(self, count: int, length: int) -> float:
        return 0.0

    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        rows = _spherical.orthonormal_rows(min(count, length), length, generator)
        return _with_negatives(rows * math.sqrt(length), count)


class Frame(Orthogonal):
    """Points spread over the sphere by optimisation, where there are too many for an orthogonal set."""

    def capacity(self, length: int) -> int:
        # As many as there are sign patterns. More would crowd until rounding made two the same.
        return 2 ** min(length, MOST_CHIPS.bit_length())

    def cosine(self, count: int, length: int) -> float:
        if count <= super().capacity(length):
            return super().cosine(count, length)
        if count <= _spherical.LARGEST_OPTIMISED_FRAME:
            return quality(_spherical.frame(count, length)).largest_cosine
        return math.sqrt(1 - count ** (-4 / length))  # What the closest pair of random codes comes to.

    def draw(self, count: int, length: int, generator: Generator) -> Tensor:
        if count <= super().capacity(length):
            return super().draw(count, length, generator)
        return _spherical.frame(count, length)[_pick(count, count, generator)]


FAMILIES: dict[str, Family] = {
    "hadamard": Hadamard(),
    "walsh": Walsh(),
    "kasami": Kasami(),
    "m-sequence": MSequence(),
    "gold": Gold(),
    "kasami-large": LargeKasami(),
    "simplex": Simplex(),
    "orthogonal": Orthogonal(),
    "frame": Frame(),
}
