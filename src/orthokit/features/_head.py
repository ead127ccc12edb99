"""A ridge classifier on frozen features, with every image's held-out scores from the same factorisation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import cholesky, qr, solve, solve_triangular

from orthokit._core.errors import InputError
from orthokit.features._temperature import fit_temperature

# The penalty, as a fraction of an image's mean squared norm. One value for every set and size needs no
# eigendecomposition, and leaves no choice to leak into the held-out scores.
_ALPHA = 0.5
_VARIANCE_FLOOR = 0.01  # Of the mean variance, so that a feature that is nearly constant is not blown up.
_BLOCK, _FEW = 384, 3


class HeadFit(NamedTuple):
    """A linear head for the raw features. Its probabilities are the softmax of ``scores / temperature``."""

    weight: Tensor
    bias: Tensor
    temperature: float
    held_out: Tensor
    """``(images, classes)`` scores, each from a head that was fitted without the image's fold."""


@torch.no_grad()
def fit_linear_head(
    features: Tensor, labels: Tensor, folds: Tensor | None = None, *, balance: bool = False
) -> HeadFit:
    """Fit ridge regression from standardised features to one-hot labels, on the CPU.

    Images with one number in ``folds`` are held out together: give fold numbers or, which is quicker and
    nearer to the final head, each image's group of copies. By default each image is held out alone. The
    features' scale and the class weights are taken from all the images; nothing is tuned. With ``balance``,
    every class weighs the same. The temperature is fitted to the held-out scores.

    >>> features, labels = torch.eye(3).repeat(4, 1), torch.arange(3).repeat(4)
    >>> fit_linear_head(features, labels).held_out.argmax(1)[:3].tolist()
    [0, 1, 2]
    """
    features, labels = features.cpu().float(), labels.cpu()
    folds = torch.arange(len(labels)) if folds is None else folds.cpu().unique(return_inverse=True)[1]
    counts = labels.bincount()
    if (counts > 0).sum() < 2 or not folds.any():
        raise InputError("A head needs at least two classes, and two images that are not copies.")
    weights = len(labels) / ((counts > 0).sum() * counts[labels]) if balance else torch.ones(len(labels))
    roots, prior = weights.sqrt()[:, None], labels.bincount(weights).float() / len(labels)
    mean = weights @ features / len(labels)
    rows = (features - mean).mul_(roots)
    variance = rows.square().mean(0)
    if not variance.isfinite().all():
        raise InputError("The classifier's input holds NaN or infinity. Check the scale of the inputs.")
    if (features[0] == features).all():
        raise InputError("The classifier's input is the same for every image, so it cannot be fitted.")
    scale = (variance + _VARIANCE_FLOOR * variance.mean()).rsqrt()
    rows *= scale
    span = None
    if _FEW * len(rows) < rows.shape[1]:  # The weights lie in the rows' span, where the fit is cheaper.
        span, triangle = qr(rows.T)
        rows = triangle.T

    factor = _factor(rows, _ALPHA * (variance * scale.square()).sum().item())
    moments = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, labels, rows * roots)
    weight = solve_triangular(factor.T, solve_triangular(factor, moments.T, upper=False), upper=True).T
    targets = torch.zeros(len(labels), len(counts)).scatter_(1, labels[:, None], 1)
    residuals = (targets - prior).mul_(roots).addmm_(rows, weight.T, alpha=-1)
    # The hat matrix is basis·basisᵀ. Its last column is the intercept's.
    basis = torch.cat([solve_triangular(factor, rows.T, upper=False).T, roots / len(labels) ** 0.5], 1)
    held_out = targets.sub_(_leave_out_(residuals, basis, folds).div_(roots))

    # Nothing can predict a class that lies in one fold, so its images say nothing of the temperature.
    spread = (folds * len(counts) + labels).unique().remainder(len(counts)).bincount()[labels] > 1
    temperature = fit_temperature(held_out[spread], labels[spread], weights[spread])
    weight = ((weight if span is None else weight @ span.T) * scale).contiguous()
    return HeadFit(weight, prior - weight @ mean, temperature, held_out)


def _factor(rows: Tensor, alpha: float) -> Tensor:
    """Return the Cholesky factor of ``rowsᵀ·rows + alpha·I``, of which only the lower triangle is read."""
    gram = alpha * torch.eye(rows.shape[1])
    for start in range(0, len(gram), _BLOCK):
        stop = start + _BLOCK
        gram[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
    return cholesky(gram)


def _leave_out_(residuals: Tensor, basis: Tensor, folds: Tensor) -> Tensor:
    """Turn a fold's residuals e into those of a fit without it: ``(I − B·Bᵀ)⁻¹·e``, B its rows of basis."""
    sizes, order = folds.bincount()[folds], folds.argsort(stable=True)
    for size in sizes.unique().tolist():
        members = order[sizes[order] == size].view(-1, size)
        for rows in members.split(max(1, 2048 // size)):
            block, errors = basis[rows], residuals[rows]
            if size == 1:
                residuals[rows] = errors / (1 - block.square().sum(2, keepdim=True))
            elif size <= basis.shape[1]:
                residuals[rows] = solve(torch.eye(size) - block @ block.mT, errors)
            else:  # Woodbury's identity.
                inner = torch.eye(basis.shape[1]) - block.mT @ block
                residuals[rows] = errors + block @ solve(inner, block.mT @ errors)
    return residuals
