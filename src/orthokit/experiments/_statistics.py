"""Intervals, and the verdict on whether one way of training beats another."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from orthokit._core.errors import InputError

_ERROR_RATE = 0.05


class Difference(NamedTuple):
    """A mean difference, and half the width of its interval. It also has a ``verdict``."""

    mean: float
    reach: float

    @property
    def verdict(self) -> str:
        """``better``, ``worse`` or ``cannot tell``."""
        return "better" if self.mean > self.reach else "worse" if self.mean < -self.reach else "cannot tell"

    def __str__(self) -> str:
        return f"{self.mean:+.2f} ± {self.reach:.2f}" if math.isfinite(self.reach) else f"{self.mean:+.2f}"


def paired_difference(scores: ArrayLike, baseline: ArrayLike, comparisons: int = 1) -> Difference:
    """Compare scores of shape ``(seeds,)``, or ``(seeds, images)``, that share their seeds and images.

    The intervals of all ``comparisons`` hold together 95% of the time (Bonferroni). Given each image's
    score, the interval allows for the luck of the test images as well as that of the seeds. One seed gives no
    interval (an infinite ``reach``), and nor do seeds that all gain exactly the same, unless there are
    enough for a sign test: six, for one comparison.

    >>> difference = paired_difference([91.0, 92.2, 91.4], [90.0, 91.0, 90.6])
    >>> str(difference), difference.verdict
    ('+1.00 ± 0.50', 'better')
    """
    from scipy.special import stdtrit

    ours, theirs = np.asarray(scores, float), np.asarray(baseline, float)
    if ours.shape != theirs.shape or ours.ndim not in (1, 2) or not ours.size:
        raise InputError(
            f"Both must be (seeds,) or (seeds, images) alike, not {ours.shape} and {theirs.shape}."
        )
    gaps = (ours - theirs).reshape(len(ours), -1)
    seeds, images = gaps.shape
    error_rate = _ERROR_RATE / comparisons
    # Counts of right answers can tie by chance. That leaves no spread, and only the signs as evidence.
    is_tied = images == 1 and np.allclose(gaps, gaps[0], rtol=1e-9, atol=0)
    if seeds < 2 or (is_tied and 2.0 ** (1 - seeds) > error_rate):
        return Difference(float(gaps.mean()), math.inf)
    if images > 1 and not gaps.any():
        # So large a share of images could differ with none of them among these (Clopper and Pearson).
        return Difference(0.0, float(np.abs(ours).max() * (1 - error_rate ** (1 / images))))
    by_seed, by_image = gaps.mean(1), gaps.mean(0)
    parts = [(by_seed.var(ddof=1) / seeds, seeds - 1)]
    if images > 1:
        # The noise of single answers is in both variances, and is counted with the seeds'.
        residual = gaps - by_seed[:, None] - by_image + gaps.mean()
        noise = np.square(residual).mean() / (seeds - 1) / (images - 1)
        # It is also the least that theirs can be, however closely a few seeds happen to agree.
        of_images = max(0, by_image.var(ddof=1) / images - noise)
        parts = [(max(noise, parts[0][0]), seeds - 1), (of_images, images - 1)]
    # Each part has its own quantile (Banerjee): with few seeds, pooled degrees of freedom promise too much.
    level = 1 - error_rate / 2
    reach = math.sqrt(sum(stdtrit(freedom, level) ** 2 * variance for variance, freedom in parts))
    return Difference(float(gaps.mean()), reach)
