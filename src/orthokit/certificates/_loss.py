"""The loss that trains for a certified radius."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32
from orthokit._core.isolation import no_autocast
from orthokit.operators import layer_roles

_FIRST_MARGIN, _RAMP = 0.3, 0.5
# A short radius generalises better with a margin beyond it. A long one is hard enough to reach as it is.
_USUAL_MARGIN = 0.3


class CertifiedLoss(nn.Module):
    """Generalised cross-entropy on the worst scores within a margin: ``T·(1 − p_y^q) / q``.

    Here ``p = softmax((f_j + m·‖w_y − w_j‖) / T)``, ``f`` are the scores, ``y`` is the label and ``w`` are
    the rows of the model's last ``nn.Linear``. Both ``f`` and ``w`` are first divided by the rows'
    root-mean-square length, so the head needs no constraint. The layers before the head should have a
    Lipschitz bound of 1 from the units of ``radius``.

    Call it as ``criterion(scores, labels, progress)``, with the fraction of training that is done. Over the
    first half, ``m`` rises from 30% and ``q`` from 0. Without ``progress`` both are at their full values.

    Args:
        model: A classifier that ends in ``nn.Linear``, whose weights are read at each call.
        radius: The L2 radius to certify. It sets the defaults of the next three.
        margin: ``m``. A larger one certifies longer radii and costs clean accuracy.
        temperature: ``T``, in the units of ``radius``.
        saturation: ``q``, from 0 to 1. At 0 the loss is cross-entropy. Above, it gives up on samples that
            are far from the margin, and spends the network on those that it can certify.
        example: An input, to find the head by. By default a small one is guessed.

    >>> model = nn.Linear(2, 2, bias=False)
    >>> model.weight.data = torch.eye(2)
    >>> criterion = CertifiedLoss(model, radius=0.5, margin=2**-0.5, temperature=1, saturation=0)
    >>> round(criterion(model(torch.tensor([[1.0, 0]])), torch.tensor([0])).item(), 3)  # log 2
    0.693

    The generalised cross-entropy is from Zhang and Sabuncu, NeurIPS 2018.
    """

    def __init__(
        self,
        model: nn.Module,
        radius: float,
        *,
        margin: float | None = None,
        temperature: float | None = None,
        saturation: float | None = None,
        example: Any = None,
    ) -> None:
        super().__init__()
        if not 0 < radius < math.inf:
            raise InputError(f"radius must be a positive number, not {radius}.")
        self.margin = min(2 * radius, max(radius, _USUAL_MARGIN)) if margin is None else margin
        self.temperature = min(0.2, 1.5 * radius) if temperature is None else temperature
        if not (0 <= self.margin < math.inf and 0 < self.temperature < math.inf):
            raise InputError(f"margin is at least 0 and temperature above 0, not {margin} and {temperature}.")
        self.saturation = min(0.6, 0.3 + radius / 5) if saturation is None else saturation
        if not 0 <= self.saturation <= 1:
            raise InputError(f"saturation lies in [0, 1], unlike {saturation}.")
        heads = [layer for layer, role in layer_roles(model, example).items() if role == "head"]
        if len(heads) != 1 or not isinstance(heads[0], nn.Linear):
            found = ", ".join(type(head).__name__ for head in heads) or "none"
            raise InputError(f"CertifiedLoss needs a model whose one head is an nn.Linear. Found {found}.")
        self._heads = (heads[0],)  # In a tuple, so that the model's parameters do not become the loss's.

    def forward(self, scores: Tensor, labels: Tensor, progress: float | Tensor = 1.0) -> Tensor:
        rows = self._heads[0].weight
        if (
            scores.shape[1:] != rows.shape[:1]
            or labels.shape != scores.shape[:1]
            or labels.is_floating_point()
        ):
            raise InputError(
                f"Expected scores of shape [batch, {len(rows)}] and an integer label for each row, "
                f"not {list(scores.shape)} and {labels.dtype} of shape {list(labels.shape)}."
            )
        ramp = torch.as_tensor(progress / _RAMP).clamp(0, 1)
        margin, labels = self.margin * (_FIRST_MARGIN + (1 - _FIRST_MARGIN) * ramp), labels.long()
        with no_autocast(scores.device):
            rows = rows.to(at_least_float32(rows.dtype))
            tiny, squares = torch.finfo(rows.dtype).tiny, rows.square().sum(1)
            distances = squares[labels, None] + squares - 2 * rows[labels] @ rows.T
            # The label's own distance is rounding noise, where the root's slope has no bound.
            distances = distances.scatter(1, labels[:, None], 0).clamp(min=tiny).sqrt()
            unit = self.temperature * squares.mean().clamp(min=tiny).sqrt()
            entropy = cross_entropy((scores + margin * distances) / unit, labels, reduction="none")
        power = (self.saturation * ramp).clamp(min=1e-12)
        return self.temperature * (-torch.expm1(-power * entropy) / power).mean()
