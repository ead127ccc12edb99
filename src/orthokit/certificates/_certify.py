"""Radii within which a classifier's label cannot change."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of
from orthokit.certificates._bounds import check_batch, with_linear_heads
from orthokit.certificates._graph import Graph, samples_of
from orthokit.certificates._trace import exact_evaluation, trace
from orthokit.operators import scores_of

_EPSILON = torch.finfo(torch.float32).eps
_TINY = torch.finfo(torch.float32).tiny


class Certifier(nn.Module):
    """Turns a model's scores into L2 radii: ``min_j (f_y − f_j) / (L·‖w_y − w_j‖)``, less rounding.

    ``y`` is the top class, ``w`` are the rows of the model's last linear layer, and ``L``, kept as
    ``bound``, is the Lipschitz bound of everything before it. They are computed once, from the weights as
    they are now. The forward pass is plain tensor operations, so it can be exported with the model.

    Args:
        model: Maps a batch to ``(batch, classes)`` scores. Give the scores that it computes inside
            :func:`exact_evaluation`; for a model with a code head, those of ``to_linear(model)``.
        input_shape: Of one input, such as ``(3, 32, 32)``.
        input_range: The lowest and highest entries of any input. It sets the allowance for rounding.

    >>> model = nn.Linear(2, 2, bias=False)
    >>> model.weight.data = torch.eye(2)
    >>> round(Certifier(model, (2,))(model(torch.tensor([[1.0, 0]]))).item(), 3)
    0.707
    """

    rows: Tensor
    squares: Tensor

    def __init__(
        self, model: nn.Module, input_shape: Sequence[int], input_range: tuple[float, float] = (0, 1)
    ) -> None:
        super().__init__()
        low, high = input_range
        if not -math.inf < low <= high < math.inf:
            raise InputError(f"input_range must be a finite (lowest, highest), not {input_range}.")
        # Near the middle of the range, but not on it: a normalised model may map that to nothing but zeros.
        noise = torch.rand(*input_shape, generator=torch.Generator(), device="cpu") - 0.5
        weight = next((part for part in model.parameters() if part.is_floating_point()), noise)
        sample = ((low + high) / 2 + 0.1 * (high - low) * noise).to(device_of(model), weight.dtype)
        graph, (scores,) = trace(with_linear_heads(model), sample, lambda output: scores_of(output)[:1])
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise InputError(
                f"Expected scores for two or more classes, not of shape {list(scores.shape[1:])}."
            )
        if samples_of(scores, [1]).flatten().tolist() != [1, 2]:
            raise InputError("Each row of the model's scores must depend on that sample, and on no other.")
        features, rows = _split_at_head(graph, scores)
        self.bound = graph.bound([features]).lipschitz
        _, error, self.error_rate = graph.bound([scores])
        # Rounding may shrink the margin at the changed input, and may have swollen it at this one.
        self.allowance = 2 * (error + self.error_rate * 0.55 * (high - low) * math.sqrt(sample.numel()))
        if rows is None:  # Each score is its own feature, so every distance is √2.
            rows, squares, self.scale = (
                noise.new_zeros(scores.shape[1], 1),
                noise.new_ones(scores.shape[1]),
                1.0,
            )
        else:
            rows = rows - rows.mean(0)
            self.scale = rows.abs().max().item() or 1.0
            rows = rows / self.scale
            # Enough to cover any rounding in |a|² + |b|² − 2·a·b, so that a distance is never too short.
            squares = rows.square().sum(1) * (1 + (rows.shape[1] + 16) * _EPSILON)
        self.register_buffer("rows", rows.to(sample.device, torch.float32), persistent=False)
        self.register_buffer("squares", squares.to(sample.device, torch.float32), persistent=False)

    def forward(self, scores: Tensor) -> Tensor:
        """Return the radius of each row's top class. It is 0 where nothing can be proved."""
        best, labels = scores.max(1, keepdim=True)
        with torch.autocast(scores.device.type, enabled=False):
            closeness = self.rows[labels[:, 0]] @ self.rows.T
        distances = (self.squares[labels] + self.squares - 2 * closeness).clamp(min=0).sqrt()
        slopes = distances * (self.bound * self.scale * (1 + 8 * _EPSILON)) + (self.error_rate + _TINY)
        radii = ((best - scores).float() - self.allowance) / slopes
        is_label = torch.arange(scores.shape[1], device=scores.device) == labels
        radii = radii.masked_fill(is_label, math.inf)
        # A comparison with NaN is false, so overflow proves nothing.
        return torch.where((radii > 0) & (best < math.inf), radii, 0).amin(1)


def certify(model: nn.Module, inputs: Tensor, *, batch_size: int = 256) -> tuple[Tensor, Tensor]:
    """Return each input's label, and an L2 radius: no shorter change of the input alters the label.

    The model runs in evaluation mode. The radius is in the units of ``inputs``, so for radii in pixels
    give a model that includes its normalisation. To certify many batches, make a :class:`Certifier` once.

    >>> model = nn.Linear(2, 2, bias=False)
    >>> model.weight.data = torch.eye(2)
    >>> labels, radii = certify(model, torch.tensor([[0.0, 1]]))
    >>> labels.item(), round(radii.item(), 3)
    (1, 0.707)
    """
    check_batch(inputs)
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    model, device = with_linear_heads(model), device_of(model)
    certifier = Certifier(model, inputs.shape[1:], (inputs.min().item(), inputs.max().item()))
    labels, radii = [], []
    with exact_evaluation(model, device):
        for batch in inputs.split(batch_size):
            scores = scores_of(model(batch.to(device, copy=True)))[0]  # The model may work in place.
            labels.append(scores.argmax(1))
            radii.append(certifier(scores))
    return torch.cat(labels).to(inputs.device), torch.cat(radii).to(inputs.device)


def _split_at_head(graph: Graph, scores: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the ids of the features that a last linear layer reads, and its rows with any later scale.

    If the model ends in another way, the scores are the features.
    """
    ids, scale = scores, torch.ones(scores.shape, dtype=torch.float64, device="cpu")
    while source := graph.source(ids):
        step, places = source
        row = places // step.shape[-1]
        within_rows = torch.equal(row, row[:, :1].expand_as(row))
        if step.slope is not None:
            scale = scale * step.slope.expand(step.shape).flatten()[places]
        elif step.matrix is not None and within_rows:
            rows = scale[..., None] * step.matrix.to(scale)[places % step.shape[-1]]
            if torch.equal(rows[0], rows[1]):
                return step.operands[0][row[:, 0]], rows[0]
            break
        elif not (step.keeps_margins and within_rows and (scale == scale[:, :1]).all()):
            break
        ids = step.operands[0].flatten()[places]
    return scores, None
