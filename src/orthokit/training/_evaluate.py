"""Scoring a split, and fitting to held-out images a temperature and a detector of unknown ones."""

import dataclasses
from typing import Any

import torch
from torch import nn

from orthokit._core.distributed import World
from orthokit._core.progress import progress_bar
from orthokit.config.run_config import ModelSpec
from orthokit.data import Split
from orthokit.features import UnknownDetector, fit_temperature, fit_unknown_detector
from orthokit.inference import Evaluation, Scorer, Scores, inference_batch_size

_MOST_HELD_OUT, _MOST_LOGITS = 2000, 2**22
_DESCRIBED, _DESCRIBED_IN_A_CLASS = 1000, 5  # Training images, from which the detector learns the classes.


def evaluate(scorer: Scorer, split: Split, world: World, *, use_bfloat16: bool = False) -> Evaluation:
    """Classify a split, of which each process takes its shard. Every image counts exactly once."""
    own, size = _shard(scorer, split, world), inference_batch_size(scorer.normaliser)
    scores = scorer.scores(own.batches(size), use_bfloat16=use_bfloat16)
    parts = map(Evaluation.of, scores, own.labels.split(size))
    return Evaluation.cat(world.all_gather(Evaluation.cat(parts)))


def score(
    scorer: Scorer, split: Split, world: World, *, use_bfloat16: bool = False, progress: bool = False
) -> Scores:
    """Return the scores of a whole split, which is not empty, on the CPU."""
    own, parts = _shard(scorer, split, world), []
    with progress_bar("Computing features", len(own), show=progress) as advance:
        for scores in scorer.scores(
            own.batches(inference_batch_size(scorer.normaliser)), use_bfloat16=use_bfloat16
        ):
            parts.append([None if column is None else column.cpu() for column in scores])
            advance(len(scores.logits))
    columns: Any = zip(*(part for shard in world.all_gather(parts) for part in shard), strict=True)
    return Scores(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]


def calibrate(
    model: nn.Module, spec: ModelSpec, held_out: Split, world: World
) -> tuple[ModelSpec, Split, Scores]:
    """Fit the temperature to some of the images. Return the spec with it, those images and their scores."""
    most = max(1, min(_MOST_HELD_OUT, _MOST_LOGITS // len(spec.classes)))
    some = held_out.take(slice(None, None, -(-len(held_out) // most)))
    scores = score(Scorer(model, spec, features=True), some, world)
    factor = world.broadcast(fit_temperature(scores.logits, some.labels))
    spec = dataclasses.replace(spec, temperature=spec.temperature * factor)
    return spec, some, scores._replace(logits=scores.logits / factor)


def fit_detector(
    model: nn.Module, spec: ModelSpec, train: Split, held_out: Scores, world: World
) -> UnknownDetector:
    """Fit a detector to a trained network's features of some training images."""
    some = train.share(max(_DESCRIBED, _DESCRIBED_IN_A_CLASS * len(spec.classes)) / len(train))
    _, _, frames, *_, summary = score(Scorer(model, spec, features=True), some, world)
    assert summary is not None
    assert frames is not None
    groups = torch.from_numpy(some.identities.families)
    return fit_unknown_detector(
        summary, some.labels, frames, groups, classes=len(spec.classes), validation=held_out.summary
    )


def _shard(scorer: Scorer, split: Split, world: World) -> Split:
    world.broadcast_buffers(scorer.model)
    return split.take(world.shard(torch.arange(len(split)))) if world.world_size > 1 else split
