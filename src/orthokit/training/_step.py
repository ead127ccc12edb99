"""One training step: augment, take the loss and its gradient, and update the weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from orthokit._core.errors import InputError
from orthokit._core.hardware import is_out_of_memory
from orthokit.certificates import CertifiedLoss
from orthokit.constraints import OrthogonalConstraint
from orthokit.data import photo_augmentation
from orthokit.heads import head_kind
from orthokit.models import CERTIFIED, NETWORKS
from orthokit.penalties import OrthogonalityPenalty
from orthokit.training._optimizers import lr_scale, make_optimizer
from orthokit.training._plan import Plan

_OVERSHOOT = 0.75  # Strong noise stays within it, and no usual standardising does.


class Step:
    """``step(pixels, labels, draws, done)`` trains on a batch and returns its loss.

    ``done`` is the fraction of the run that is done. ``weight`` makes the mean of the processes' gradients
    that of the whole batch, when their shards differ in size.
    """

    def __init__(self, model: nn.Module, plan: Plan, weight: float) -> None:
        config, device = plan.config, plan.world.device
        self._config, self._model, self._weight = config, model, weight
        self._normaliser = config.spec.normaliser().to(device)
        self._blank = -self._normaliser.shift / self._normaliser.scale
        self._transforms = [f for f in (config.augment and photo_augmentation, plan.user.transform) if f]
        self._range_checked = False
        counts = plan.data.train.labels.bincount(minlength=len(plan.data.classes)).to(device)
        self._criterion: Callable[[Any, Tensor, Tensor], Tensor]
        if config.spec.certify is None:
            loss = head_kind(config.spec.architecture.head).criterion(model, counts, config.settings)
            self._criterion = lambda output, labels, _: loss(output, labels)
        else:
            self._criterion = CertifiedLoss(model, config.spec.certify)
        example = self._normaliser(plan.data.train.pixels(slice(2)).to(device))
        self._penalty = OrthogonalityPenalty(model, **config.penalty) if config.penalty else None
        self._lr = torch.tensor(config.lr, device=device)
        self._optimizer = make_optimizer(model, config, self._lr, example)
        if plan.constrained:
            OrthogonalConstraint(model, plan.constrained).attach(self._optimizer)
        if plan.world.world_size > 1:
            ours = config.spec.architecture.name in (
                *NETWORKS,
                CERTIFIED,
            )  # Others may have layers that go unused.
            self._model = DistributedDataParallel(model, find_unused_parameters=not ours)
        self._forward = torch.compile(Step._loss, dynamic=False) if config.compile else Step._loss

    def __call__(self, pixels: Tensor, labels: Tensor, draws: Tensor, done: Tensor) -> Tensor:
        self._lr.copy_(self._config.lr * lr_scale(self._config, done))
        self._model.zero_grad()
        if self._transforms:  # They are left out of compilation, as a user's may be any Python.
            pixels = self._transformed(self._config.augmentation.apply(pixels, draws, self._blank))
        use_bfloat16 = self._config.precision == "bfloat16"
        with torch.autocast(pixels.device.type, torch.bfloat16, use_bfloat16, cache_enabled=False):
            loss = self._forward(self, pixels, labels, draws, done)
            total = loss if self._penalty is None else loss + self._penalty()
        total.backward()
        self._optimizer.step()
        return loss.detach()

    def state(self) -> dict[int, Any]:
        """Return what the optimiser remembers of each parameter."""
        parameters = (parameter for group in self._optimizer.param_groups for parameter in group["params"])
        states = (self._optimizer.state.get(parameter) for parameter in parameters)
        return {index: state for index, state in enumerate(states) if state}

    def restore(self, states: list[dict[int, Any]]) -> None:
        """Take up what :meth:`state` returned. A checkpoint of version 1 has Muon's apart, as a second."""
        state, groups = dict(states[0]), self._optimizer.param_groups
        start = sum(len(group["params"]) for group in groups[:-1])
        for index, old in states[1].items() if states[1:] else ():
            state[start + index] = {"momentum_buffer": old["average"]}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        self._optimizer.param_groups = groups  # Loading copied the tensor that we write the schedule to.

    def _transformed(self, pixels: Tensor) -> Tensor:
        white = 255 if self._config.spec.pixels.white else 1
        images = pixels.movedim(3, 1).contiguous() / white
        for transform in self._transforms:
            images = _applied(transform, images)
        if white == 255 and not self._range_checked:  # Once, as it waits for a GPU.
            self._range_checked, (low, high) = True, images.aminmax()
            if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
                raise InputError(
                    f"transform gave values from {low:.3g} to {high:.3g}, where 0 is black and 1 is white. "
                    "Leave out Normalize: the model standardises its own input, in prediction too."
                )
        return images.movedim(1, 3).contiguous() * white

    def _loss(self, pixels: Tensor, labels: Tensor, draws: Tensor, done: Tensor) -> Tensor:
        if not self._transforms:
            pixels = self._config.augmentation.apply(pixels, draws, self._blank)
        return self._weight * self._criterion(self._model(self._normaliser(pixels)), labels, done)


def _applied(transform: Callable[[Tensor], Any], batch: Tensor) -> Tensor:
    shape = batch.shape
    try:
        images = transform(batch)
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"transform failed on a float batch {list(shape)} from 0 to 1: {error}. It gets no PIL images or "
            "bytes, so leave out ToTensor, and use torchvision.transforms.v2."
        ) from error
    is_batch = isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4
    if not (is_batch and images.shape[:2] == shape[:2]):
        found = (
            f"{images.dtype} {list(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
        )
        raise InputError(f"transform must map a float batch {list(shape)} to another, and gave {found}.")
    return images
