"""The one training loop."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import Diverged, InputError
from orthokit._core.isolation import hold_statistics, reseed
from orthokit._core.progress import progress_bar
from orthokit.data import Split, batch_count, epoch_draws, read_ahead
from orthokit.training._graph import Replayed
from orthokit.training._metrics import Scorer, answer
from orthokit.training._optimizers import rate_shares
from orthokit.training._plan import Plan
from orthokit.training._step import Step

Row = dict[str, float | None]


@dataclass
class Progress:
    """How far a run has come. With the model's weights, it is all that continuing needs."""

    member: int = 0
    step: int = 0
    seconds: float = 0.0
    history: list[Row] = field(default_factory=list)
    kept_epoch: int = 0
    loss_sum: Tensor = field(default_factory=lambda: torch.zeros(()))
    optimizers: list[Any] | None = None
    best: tuple[int, Tensor, dict[str, Tensor]] | None = None
    """The best epoch so far, which validation images it got right, and its weights."""


Offer = Callable[[Callable[[], Progress]], None]
"""Called after each step, with a way to get the progress if it is time to save it."""


def fit(model: nn.Module, plan: Plan, progress: Progress, offer: Offer) -> None:
    """Train the model in place, from where ``progress`` stands, and record there how it went."""
    options, recipe, team, train = plan.options, plan.recipe, plan.team, plan.data.train
    device, per_epoch = team.device, batch_count(len(train), recipe.batch_size)
    steps, seed = recipe.epochs * per_epoch, options.seed + 2**63 * progress.member
    step = Step(model, plan, _gradient_weight(plan, per_epoch))
    if progress.optimizers is not None:
        step.restore(progress.optimizers)
    run = Replayed(step, device) if options.graph and device.type == "cuda" and team.size == 1 else step
    scorer = Scorer(model, plan.blueprint.normaliser().to(device))
    progress.loss_sum, origin = progress.loss_sum.to(device), time.perf_counter() - progress.seconds

    def validate(epoch: int) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, recipe.precision == "bfloat16"):
            right = answer(scorer, plan.data.val, team).right
        if (
            len(right)
            and options.keep != "last"
            and (not progress.best or right.sum() > progress.best[1].sum())
        ):
            progress.best = epoch, right, copy.deepcopy(model.state_dict())
        return right

    def checked() -> Progress:
        if not (progress.loss_sum + nn.utils.get_total_norm(model.parameters())).isfinite():
            raise Diverged(
                f"Training diverged in epoch {math.ceil(progress.step / per_epoch)}. "
                f"Use a --rate below {recipe.rate:g}"
                + ", or a lower --strength" * bool(recipe.strength)
                + "."
            )
        return dataclasses.replace(progress, optimizers=step.state(), seconds=time.perf_counter() - origin)

    model.train()
    if recipe.pretrained:
        # Small batches' statistics would move every feature from under the fitted head.
        hold_statistics(model)
        if progress.step == 0 < steps:  # That head may be better than anything that training makes of it.
            validate(0)
    with progress_bar("Training", steps - progress.step, show=plan.shows_progress) as advance:
        for epoch in range(progress.step // per_epoch + 1, recipe.epochs + 1):
            draws = epoch_draws(len(train), recipe.batch_size, seed, epoch, train.rows.device)
            draws = team.share(draws[progress.step % per_epoch :], 1)
            shares = rate_shares(recipe, torch.arange(progress.step, epoch * per_epoch, device=device), steps)
            for (pixels, labels, moves), share in zip(_batches(train, draws, device), shares, strict=True):
                reseed(hash((seed, progress.step, team.rank)), device)  # For dropout.
                progress.loss_sum += run(pixels, labels, moves, share)
                progress.step += 1
                advance()
                if progress.step % per_epoch == 0:
                    # Reading the loss only once an epoch keeps a GPU busy.
                    checked()
                    loss = sum(team.gather(progress.loss_sum.item())) / (team.size * per_epoch)
                    right = validate(epoch)
                    accuracy = right.double().mean().item() if len(right) else None
                    row = {"epoch": epoch, "loss": loss, "validation_accuracy": accuracy}
                    row["seconds"] = time.perf_counter() - origin
                    progress.history.append(
                        {"member": progress.member + 1} | row if options.members > 1 else row
                    )
                    progress.loss_sum.zero_()
                offer(checked)
    kept = recipe.epochs
    if best := progress.best:
        last = validate(kept) if best[0] != kept else best[1]
        if options.keep == "best" or is_clearly_better(best[1], last):
            kept = best[0]
            model.load_state_dict(best[2])
    model.zero_grad()
    progress.kept_epoch, progress.seconds = max(progress.kept_epoch, kept), time.perf_counter() - origin


def is_clearly_better(right: Tensor, other_right: Tensor) -> bool:
    """Return whether one model beats another on the same images by over two standard errors (McNemar)."""
    lead, disagreements = int(right.sum() - other_right.sum()), int((right != other_right).sum())
    return lead > 2 * math.sqrt(disagreements)


def _batches(train: Split, draws: Tensor, device: torch.device) -> Iterator[list[Tensor]]:
    batches = ((train.pixels(some[:, 0]), train.labels[some[:, 0]], some) for some in draws)
    # Large images on the CPU may be coming from a disk.
    streamed = train.store.is_cpu and len(train) * train.store[0].nbytes > 2**28
    return ([part.to(device) for part in batch] for batch in (read_ahead(batches) if streamed else batches))


def _gradient_weight(plan: Plan, per_epoch: int) -> float:
    team, size = plan.team, math.ceil(len(plan.data.train) / per_epoch)
    if size < 2 * team.size:
        raise InputError(
            f"Batches of {size} images are too small for {team.size} processes, which need two each. "
            "Raise --batch-size, or use fewer processes."
        )
    return len(team.share(torch.arange(size))) * team.size / size
