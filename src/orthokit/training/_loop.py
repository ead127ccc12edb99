"""The one training loop."""

import copy
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from orthokit.data import Normaliser, Split, augment, batch_count, shuffled_batches
from orthokit.errors import Diverged
from orthokit.heads import CodeLoss, scores_of
from orthokit.isolation import hold_statistics
from orthokit.penalties import OrthogonalityPenalty
from orthokit.progress import progress_bar
from orthokit.training._metrics import probabilities
from orthokit.training._optimizers import make_optimizer, rate_share
from orthokit.training._plan import Plan

Row = dict[str, float | None]


@dataclass(frozen=True)
class _Checkpoint:
    epoch: int
    right: Tensor
    """Whether each validation image was classified correctly."""
    state: dict[str, Tensor]


def fit(
    model: nn.Module, normaliser: Normaliser, train: Split, val: Split, plan: Plan
) -> tuple[list[Row], int]:
    """Train the model in place. Return a row for each epoch, and the epoch whose weights it is left with."""
    options, recipe, device = plan.options, plan.recipe, plan.device
    criterion = _criterion(model, train.labels.bincount(), plan)
    penalty = None
    if options.penalty != "none":
        penalty = OrthogonalityPenalty(model, recipe.strength, options.penalty, squared=options.squared)
    optimizer = make_optimizer(model, recipe)
    steps = recipe.epochs * batch_count(len(train), recipe.batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_share(step, max(steps, 1)))
    autocast = functools.partial(torch.autocast, device.type, torch.bfloat16, recipe.precision == "bfloat16")

    def validate() -> Tensor:
        if not val:
            return torch.empty(0, dtype=torch.bool)
        with autocast():
            return probabilities(model, normaliser, val.pixels).argmax(1) == val.labels.cpu()

    def step(rows: Tensor) -> Tensor:
        inputs = normaliser(augment(train.pixels, rows, recipe.shift, recipe.flip))
        with autocast():
            loss = criterion(model(inputs), train.labels[rows])
            total = loss if penalty is None else loss + penalty()
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        schedule.step()
        advance()
        return loss.detach()

    history: list[Row] = []
    # A fitted head on a pretrained body may be better than anything that training makes of it.
    right = validate() if recipe.pretrained else torch.empty(0, dtype=torch.bool)
    best = _Checkpoint(0, right, copy.deepcopy(model.state_dict()))
    start = time.perf_counter()
    model.train()
    if recipe.pretrained:
        # Small batches' statistics would move every feature from under the fitted head.
        hold_statistics(model)
    with progress_bar("Training", steps, show=options.progress) as advance:
        for epoch in range(1, recipe.epochs + 1):
            batches = shuffled_batches(len(train), recipe.batch_size, device)
            # Reading the loss only once an epoch keeps a GPU busy.
            loss = torch.stack([step(rows) for rows in batches]).mean().item()
            if not (math.isfinite(loss) and nn.utils.get_total_norm(model.parameters()).isfinite()):
                raise Diverged(f"Training diverged in epoch {epoch}. Use a --rate below {recipe.rate:g}.")
            right = validate()
            if right.sum() > best.right.sum():
                best = _Checkpoint(epoch, right, copy.deepcopy(model.state_dict()))
            accuracy = right.double().mean().item() if val else None
            seconds = time.perf_counter() - start
            history.append(
                {"epoch": epoch, "loss": loss, "validation_accuracy": accuracy, "seconds": seconds}
            )
    if len(best.right) and is_clearly_better(best.right, right):
        model.load_state_dict(best.state)
        return history, best.epoch
    return history, recipe.epochs


def is_clearly_better(right: Tensor, other_right: Tensor) -> bool:
    """Return whether one model beats another on the same images by over two standard errors (McNemar)."""
    lead, disagreements = int(right.sum() - other_right.sum()), int((right != other_right).sum())
    return lead > 2 * math.sqrt(disagreements)


def _criterion(model: nn.Module, counts: Tensor, plan: Plan) -> Callable[[Any, Tensor], Tensor]:
    options = plan.options
    if plan.recipe.beta is not None:
        published = options.head == "ocl" and not options.balance
        return CodeLoss(
            model,
            plan.recipe.beta,
            label_smoothing=options.label_smoothing,
            class_counts=None if published else counts,
            logit_adjustment=float(options.balance),
        ).to(plan.device)
    offsets = counts.clamp_min(1).log() * options.balance
    return lambda output, labels: cross_entropy(
        scores_of(output)[0] + offsets, labels, label_smoothing=options.label_smoothing
    )
