"""One training step: augment, take the loss and its gradient, and update the weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from orthokit.heads import head_kind
from orthokit.models import NETWORKS
from orthokit.penalties import OrthogonalityPenalty
from orthokit.training._optimizers import make_optimizers
from orthokit.training._plan import Plan


class Step:
    """``step(pixels, labels, draws, lr_scale)`` trains on a batch and returns its loss.

    ``weight`` makes the mean of the processes' gradients that of the whole batch, when their parts differ.
    """

    def __init__(self, model: nn.Module, plan: Plan, weight: float) -> None:
        config, self._device = plan.config, plan.world.device
        self._model, self._weight, self._use_bfloat16 = model, weight, config.precision == "bfloat16"
        self._normaliser, self._augmentation = config.spec.normaliser().to(self._device), config.augmentation
        self._blank = -self._normaliser.shift / self._normaliser.scale
        counts = plan.data.train.labels.bincount().to(self._device)
        self._criterion = head_kind(config.spec.architecture.head).criterion(model, counts, config.settings)
        self._penalty = OrthogonalityPenalty(model, **config.penalty) if config.penalty else None
        self._optimizers = make_optimizers(model, config, len(plan.data.classes))
        self._lrs = [group["lr"] for optimizer in self._optimizers for group in optimizer.param_groups]
        self._peaks = torch.stack(self._lrs)
        if plan.world.world_size > 1:
            ours = plan.config.spec.architecture.name in NETWORKS  # Others may have layers that go unused.
            self._model = DistributedDataParallel(model, find_unused_parameters=not ours)
        self._forward = torch.compile(Step._loss, dynamic=False) if config.compile else Step._loss

    def __call__(self, pixels: Tensor, labels: Tensor, draws: Tensor, lr_scale: Tensor) -> Tensor:
        torch._foreach_copy_(self._lrs, (self._peaks * lr_scale).unbind())
        self._model.zero_grad()
        with torch.autocast(self._device.type, torch.bfloat16, self._use_bfloat16, cache_enabled=False):
            loss = self._forward(self, pixels, labels, draws)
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
