"""Scoring a split, and calibrating on one."""

import math

import torch
from torch.nn.functional import cross_entropy

from orthokit._core.distributed import World
from orthokit.data import Split
from orthokit.inference import Evaluation, Scorer, inference_batch_size

_MOST_CALIBRATED, _CALIBRATED_ENTRIES = 2000, 2**22


def evaluate(scorer: Scorer, split: Split, world: World) -> Evaluation:
    """Classify a split, of which each process takes its shard. Every image counts exactly once."""
    world.broadcast_buffers(scorer.model)
    own = split.take(world.shard(torch.arange(len(split))).numpy()) if world.world_size > 1 else split
    size = inference_batch_size(scorer.normaliser)
    parts = map(Evaluation.of, scorer.logits(own.batches(size)), own.labels.split(size))
    return Evaluation.cat(world.all_gather(Evaluation.cat(parts)))


def calibrate_(scorer: Scorer, val: Split, world: World) -> Evaluation:
    """Fit the temperature that minimises the negative log-likelihood, and return the split's evaluation.

    As in Platt's method, the labels are softened by one imagined mistake, so that a model that makes
    none on a few images is not taken to be certain.
    """
    from scipy.optimize import minimize_scalar

    world.broadcast_buffers(scorer.model)
    if not val:
        return Evaluation.cat([])
    most = max(1, min(_MOST_CALIBRATED, _CALIBRATED_ENTRIES // (int(val.labels.max()) + 1)))
    some = val.take(slice(None, None, -(-len(val) // most)))
    logits, labels = torch.cat(list(scorer.logits(some.batches(256)))).cpu(), some.labels.cpu()
    smoothing = logits.shape[1] / (logits.shape[1] - 1) / (len(some) + 2)

    def loss(logarithm: float) -> float:
        return cross_entropy(logits.double() / math.exp(logarithm), labels, label_smoothing=smoothing).item()

    factor = world.broadcast(math.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded").x))
    scorer.temperature *= factor
    return Evaluation.of(logits / factor, labels) if len(some) == len(val) else evaluate(scorer, val, world)
