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

from orthokit._core.cuda_graph import GraphedFunction
from orthokit._core.errors import Diverged, InputError
from orthokit._core.isolation import hold_statistics, reseed
from orthokit._core.progress import progress_bar
from orthokit.data import Split, batch_count, epoch_draws, read_ahead
from orthokit.inference import Evaluation, Scorer, class_weights
from orthokit.training._evaluate import evaluate
from orthokit.training._optimizers import lr_scale
from orthokit.training._plan import Plan
from orthokit.training._step import Step

Row = dict[str, float | None]


@dataclass
class TrainState:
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


MaybeSave = Callable[[Callable[[], TrainState]], None]
"""Called after each step, with a way to get the state if it is time to save it."""


def fit(model: nn.Module, plan: Plan, state: TrainState, maybe_save: MaybeSave) -> None:
    """Train the model in place, from where ``state`` stands, and record there how it went."""
    config, world, train = plan.config, plan.world, plan.data.train
    device, per_epoch = world.device, batch_count(len(train), config.batch_size)
    steps, seed = config.epochs * per_epoch, config.seed + 2**63 * state.member
    step = Step(model, plan, _gradient_weight(plan, per_epoch))
    if state.optimizers is not None:
        step.restore(state.optimizers)
    # A user's transform may draw its random numbers in Python, and a graph would repeat the first draw.
    graphed = config.graph and device.type == "cuda" and world.world_size == 1 and not plan.user.transform
    run = GraphedFunction(step, device) if graphed else step
    scorer = Scorer(model, dataclasses.replace(config.spec, views=1))
    state.loss_sum, origin = state.loss_sum.to(device), time.perf_counter() - state.seconds

    def validate(epoch: int) -> Evaluation:
        val = evaluate(scorer, plan.data.val, world, use_bfloat16=config.precision == "bfloat16")
        if (
            plan.data.val
            and config.keep != "last"
            and (not state.best or credit(val).sum() > state.best[1].sum())
        ):
            state.best = epoch, credit(val), copy.deepcopy(model.state_dict())
        return val

    def credit(val: Evaluation) -> Tensor:
        return val.correct * class_weights(val.labels) if config.settings["balance"] else val.correct

    def checked() -> TrainState:
        if not (state.loss_sum + nn.utils.get_total_norm(model.parameters())).isfinite():
            raise Diverged(
                f"Training diverged in epoch {math.ceil(state.step / per_epoch)}. "
                f"Use a --rate below {config.lr:g}{', or a lower --strength' if config.penalty else ''}."
            )
        return dataclasses.replace(state, optimizers=[step.state()], seconds=time.perf_counter() - origin)

    def end_epoch(epoch: int, done: Tensor) -> Evaluation:
        checked()  # Reading the loss only once an epoch keeps a GPU busy.
        loss = sum(world.all_gather(state.loss_sum.item())) / (world.world_size * per_epoch)
        val = validate(epoch)
        row: Row = {"member": state.member + 1} if config.spec.architecture.members > 1 else {}
        row |= {"epoch": epoch, "loss": loss, "validation_accuracy": val.accuracy}
        row["seconds"] = time.perf_counter() - origin
        row["validation_loss"] = val.loss.mean().item() if len(val.loss) else None
        row["lr"] = config.lr * lr_scale(config, done).item()
        state.history.append(row)
        state.loss_sum.zero_()
        for callback in plan.user.callbacks if world.is_primary else ():
            callback(dict(row))
        return val

    model.train()
    if config.pretrained:
        # Small batches' statistics would move every feature from under the fitted head.
        hold_statistics(model)
        if state.step == 0:  # That head may be better than anything that training makes of it.
            validate(0)
    last = None
    with progress_bar("Training", steps - state.step, show=config.progress) as advance:
        for epoch in range(state.step // per_epoch + 1, config.epochs + 1):
            draws = epoch_draws(len(train), config.batch_size, seed, epoch, train.rows.device)
            draws = world.shard(draws[state.step % per_epoch :], 1)
            fractions = (torch.arange(state.step, epoch * per_epoch, device=device) + 0.5) / steps
            for (pixels, labels, moves), done in zip(_batches(train, draws, device), fractions, strict=True):
                reseed(hash((seed, state.step, world.rank)), device)  # For dropout and transforms.
                state.loss_sum += run(pixels, labels, moves, done)
                state.step += 1
                advance()
                if state.step % per_epoch == 0:
                    last = end_epoch(epoch, done)
                maybe_save(checked)
    kept = config.epochs
    if (best := state.best) and best[0] != kept:
        last = validate(kept) if last is None else last
        if config.keep == "best" or is_clearly_better(best[1], credit(last)):
            kept = best[0]
            model.load_state_dict(best[2])
    model.zero_grad()
    state.kept_epoch, state.seconds = max(state.kept_epoch, kept), time.perf_counter() - origin


def is_clearly_better(correct: Tensor, other_correct: Tensor) -> bool:
    """Return whether one model beats another on the same images by over two standard errors (McNemar)."""
    gaps = correct.double() - other_correct.double()
    return bool(gaps.sum() > 2 * gaps.norm())


def _batches(train: Split, draws: Tensor, device: torch.device) -> Iterator[list[Tensor]]:
    batches = ((train.pixels(some[:, 0]), train.labels[some[:, 0]], some) for some in draws)
    # Large images on the CPU may be coming from a disk.
    streamed = train.store.is_cpu and len(train) * train.store[0].nbytes > 2**28
    return ([part.to(device) for part in batch] for batch in (read_ahead(batches) if streamed else batches))


def _gradient_weight(plan: Plan, per_epoch: int) -> float:
    world, size = plan.world, math.ceil(len(plan.data.train) / per_epoch)
    if size < 2 * world.world_size:
        raise InputError(
            f"Batches of {size} images are too small for {world.world_size} processes, which need two each. "
            "Raise --batch-size, or use fewer processes."
        )
    return len(world.shard(torch.arange(size))) * world.world_size / size
