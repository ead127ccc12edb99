"""Where in an image a model found the evidence for one class over another."""

from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.isolation import hooked, observing
from orthokit.operators import scores_of

_SMALLEST_MAP = 3


def heat_maps(model: Any, inputs: Tensor, predicted: Tensor, labels: Tensor) -> Tensor | None:
    """Return ``(images, rows, columns)``: each place's part of the predicted class's lead over the label.

    That is the activation times its gradient (HiResCAM), at the last convolution whose map has some size.
    A model that has a ``heat_maps`` method of its own gives the exact parts.
    """
    with observing(model):
        if hasattr(model, "heat_maps") and isinstance(model.head, nn.Linear):
            return model.heat_maps(inputs, model.head.weight[predicted] - model.head.weight[labels])
        maps: list[Tensor] = []

        def cut(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            if min(output.shape[2:]) < _SMALLEST_MAP:
                return output
            maps[:] = [output.detach().requires_grad_()]
            return maps[0].clone()  # An in-place activation may follow.

        with (
            hooked([part for part in model.modules() if isinstance(part, nn.Conv2d)], cut),
            torch.enable_grad(),
        ):
            scores = scores_of(model(inputs))[0]
            lead = (scores.gather(1, predicted[:, None]) - scores.gather(1, labels[:, None])).sum()
            gradient = torch.autograd.grad(lead, maps, allow_unused=True)[0] if maps else None
        return None if gradient is None else (gradient * maps[0]).sum(1)
