"""Exact t-SNE for many small sets at once, with the objective and schedule of scikit-learn's defaults."""

import math

import torch
from torch import Tensor

_EXAGGERATION, _EXAGGERATED_STEPS, _STEPS = 12.0, 250, 1000


def principal_components(distances: Tensor) -> Tensor:
    """Return each set's points on its principal axes, from ``(sets, n, n)`` squared distances."""
    centred = distances - distances.mean(1, keepdim=True)
    values, vectors = torch.linalg.eigh((centred - centred.mean(2, keepdim=True)) / -2)
    points = (vectors * values.clamp_min(0).sqrt()[:, None]).flip(2)
    # An eigenvector's sign is arbitrary: make its largest entry positive.
    return points * points.take_along_dim(points.abs().argmax(1, keepdim=True), 1).sign()


def affinities(distances: Tensor, perplexity: float) -> Tensor:
    """Return t-SNE's joint probabilities, from each point's ``3 * perplexity + 1`` nearest neighbours."""
    count = distances.shape[1]
    others = distances + torch.diag(distances.new_full((count,), math.inf))
    nearest, neighbours = others.topk(min(count - 1, int(3 * perplexity + 1)), largest=False)
    nearest = nearest - nearest[..., :1]
    nearest = nearest / nearest.mean(2, keepdim=True).clamp_min(1e-30)
    # Bisect the logarithm of each point's precision until its neighbours have the right entropy.
    log_precision = torch.zeros_like(nearest[..., :1])
    for halving in range(24):
        conditional = (-nearest * log_precision.exp()).softmax(2)
        excess = torch.special.entr(conditional).sum(2, keepdim=True) - math.log(perplexity)
        log_precision += excess.sign() * 8 / 2**halving
    joint = torch.zeros_like(distances).scatter_(2, neighbours, conditional)
    return (joint + joint.mT) / (2 * count)


def tsne(distances: Tensor, perplexity: float) -> Tensor:
    """Embed each set in the plane: ``(sets, n, n)`` squared distances give ``(sets, n, 2)`` points."""
    count = distances.shape[1]
    # With the sets on the last axis, every operation is a long vector one, however small a set is.
    joint = affinities(distances, perplexity).permute(1, 2, 0).contiguous()
    points = principal_components(distances)[..., :2].permute(2, 1, 0).contiguous()
    points *= 1e-4 / points[0].std(0, correction=0).clamp_min(1e-30)
    lr = max(count / _EXAGGERATION / 4, 50)
    for target, momentum, steps in (
        (joint * _EXAGGERATION, 0.5, _EXAGGERATED_STEPS),
        (joint, 0.8, _STEPS - _EXAGGERATED_STEPS),
    ):
        update, gains = torch.zeros_like(points), torch.ones_like(points)
        for _ in range(steps):
            gradient = divergence_gradient(points, target)
            gains = torch.where(update * gradient < 0, gains + 0.2, gains * 0.8).clamp_min_(0.01)
            points += update.mul_(momentum).addcmul_(gains, gradient, value=-lr)
    return points.permute(2, 1, 0)


def divergence_gradient(points: Tensor, joint: Tensor) -> Tensor:
    """Return the gradient of KL(P ‖ Q) for ``(2, n, sets)`` points and ``(n, n, sets)`` probabilities P."""
    offsets = points[:, :, None] - points[:, None]
    kernel = offsets[0].square().addcmul_(offsets[1], offsets[1]).add_(1).reciprocal_()
    kernel.diagonal().zero_()
    forces = torch.addcdiv(joint, kernel, kernel.sum((0, 1)), value=-1).mul_(kernel)
    return offsets.mul_(forces).sum(2).mul_(4)
