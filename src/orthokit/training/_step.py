"""One training step: augment, take the loss and its gradient, and update the weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from orthokit.data import Augmentation
from orthokit.heads import CodeLoss, scores_of
from orthokit.models import NETWORKS
from orthokit.penalties import OrthogonalityPenalty
from orthokit.training._optimizers import make_optimizers
from orthokit.training._plan import Plan


class Step:
    """``step(pixels, labels, draws, rate_share)`` trains on a batch and returns its loss.

    ``weight`` makes the mean of the processes' gradients that of the whole batch, when their parts differ.
    """

    def __init__(self, model: nn.Module, plan: Plan, weight: float) -> None:
        options, recipe, self._device = plan.options, plan.recipe, plan.team.device
        self._model, self._weight, self._halved = model, weight, recipe.precision == "bfloat16"
        self._normaliser = plan.blueprint.normaliser().to(self._device)
        self._blank = -self._normaliser.shift / self._normaliser.scale
        self._augmentation = Augmentation(recipe.shift, recipe.flip, recipe.cutout)
        self._criterion, self._penalty = _criterion(model, plan), None
        if options.penalty not in ("none", "auto"):
            layers = options.layers.split(",") if "," in options.layers else options.layers
            self._penalty = OrthogonalityPenalty(
                model, recipe.strength, options.penalty, layers, squared=options.squared
            )
        self._optimizers = make_optimizers(model, recipe, len(plan.data.classes))
        self._rates = [group["lr"] for optimizer in self._optimizers for group in optimizer.param_groups]
        self._peaks = torch.stack(self._rates)
        if plan.team.size > 1:
            ours = plan.blueprint.architecture.name in NETWORKS  # Others may have layers that go unused.
            self._model = DistributedDataParallel(model, find_unused_parameters=not ours)
        self._compiled = options.compile

    def __call__(self, pixels: Tensor, labels: Tensor, draws: Tensor, rate_share: Tensor) -> Tensor:
        torch._foreach_copy_(self._rates, (self._peaks * rate_share).unbind())
        self._model.zero_grad()
        function = torch.compile(Step._loss, dynamic=False) if self._compiled else Step._loss
        with torch.autocast(self._device.type, torch.bfloat16, self._halved, cache_enabled=False):
            loss = function(self, pixels, labels, draws)
            total = loss if self._penalty is None else loss + self._penalty()
        total.backward()
        for optimizer in self._optimizers:
            optimizer.step()
        return loss.detach()

    def state(self) -> list[Any]:
        """Return what the optimisers remember."""
        return [optimizer.state_dict()["state"] for optimizer in self._optimizers]

    def restore(self, states: list[Any]) -> None:
        """Take up what :meth:`state` returned."""
        for optimizer, state in zip(self._optimizers, states, strict=True):
            groups = optimizer.param_groups
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            optimizer.param_groups = groups  # Loading copied the rates that we write to.

    def _loss(self, pixels: Tensor, labels: Tensor, draws: Tensor) -> Tensor:
        inputs = self._normaliser(self._augmentation.apply(pixels, draws, self._blank))
        return self._weight * self._criterion(self._model(inputs), labels)


def _criterion(model: nn.Module, plan: Plan) -> Callable[[Any, Tensor], Tensor]:
    options, smoothing = plan.options, plan.recipe.label_smoothing
    counts = plan.data.train.labels.bincount().to(plan.team.device)
    if plan.recipe.beta is not None:
        published = options.head == "ocl" and not options.balance
        return CodeLoss(
            model,
            plan.recipe.beta,
            label_smoothing=smoothing,
            class_counts=None if published else counts,
            logit_adjustment=float(options.balance),
        )
    offsets = counts.clamp_min(1).log() * options.balance
    return lambda output, labels: cross_entropy(
        scores_of(output)[0] + offsets, labels, label_smoothing=smoothing
    )
