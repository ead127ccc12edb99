"""Radii within which a classifier's label cannot change."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Self

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of, full_precision, observable
from orthokit.certificates._bounds import check_batch, with_linear_heads
from orthokit.certificates._graph import Graph, samples_of
from orthokit.certificates._trace import trace
from orthokit.operators import check_materialised, scores_of

_EPSILON = torch.finfo(torch.float32).eps
_TINY = torch.finfo(torch.float32).tiny


class CertifiedModel(nn.Module):
    """A frozen copy of a classifier that returns ``(logits, radii)``, and exports like any module.

    The L2 radius of an input with top class ``y`` is ``min_j (f_y − f_j) / (L·‖w_y − w_j‖)``, less an
    allowance for rounding, and 0 where nothing is proved. ``w`` are the rows of the last linear layer, and
    ``L``, kept as ``bound``, is the Lipschitz bound of everything before it.

    Args:
        model: Maps a batch to ``(batch, classes)`` logits. Radii are in the units of its input, so for
            radii in pixels it must include its normalisation.
        input_shape: Of one input, such as ``(3, 32, 32)``. The bound holds for no other.

    >>> model = nn.Linear(2, 2, bias=False)
    >>> model.weight.data = torch.eye(2)
    >>> logits, radii = CertifiedModel(model, (2,))(torch.tensor([[1.0, 0]]))
    >>> round(radii.item(), 3)
    0.707
    """

    sample: Tensor
    rows: Tensor
    squares: Tensor

    def __init__(self, model: nn.Module, input_shape: Sequence[int]) -> None:
        super().__init__()
        if not input_shape or min(input_shape) < 1:
            raise InputError(
                f"input_shape must be that of one input, such as (3, 32, 32), not {input_shape}."
            )
        with observable():
            self.model = _frozen_copy(model)
            # Near grey, but not on it: a normalised model may map that to nothing but zeros.
            sample = 0.45 + 0.1 * torch.rand(*input_shape, generator=torch.Generator(), device="cpu")
            self.dtype = next((part for part in model.parameters() if part.is_floating_point()), sample).dtype
            sample = sample.to(device_of(model), self.dtype)
            graph, (scores,) = trace(self.model, sample, lambda output: scores_of(output)[:1])
            _check_scores(scores)
            features, rows = _split_at_head(graph, scores)
            self.bound = graph.bound([features]).lipschitz
            _, self.error, self.error_rate = graph.bound([scores])
            rows, squares, self.scale = _distance_terms(rows, scores.shape[1])
            self.register_buffer("sample", sample, persistent=False)
            self.register_buffer("rows", rows.to(sample.device, torch.float32), persistent=False)
            self.register_buffer("squares", squares.to(sample.device, torch.float32), persistent=False)
        self.register_load_state_dict_pre_hook(_refuse_loading)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, which is what was traced."""
        return super().train(False)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the radius of each row's top class."""
        if inputs.shape[1:] != self.sample.shape or not inputs.dtype == self.sample.dtype == self.dtype:
            raise InputError(
                f"The certificate is for a {self.dtype} model and inputs of shape {list(self.sample.shape)}, "
                f"not {inputs.dtype} of shape {list(inputs.shape[1:])}. Convert them, or make another."
            )
        with nullcontext() if torch.compiler.is_exporting() else full_precision(inputs.device):
            logits = scores_of(self.model(inputs.clone()))[0]  # The model may work in place.
            return logits, self._radii(logits, self.allowance(inputs))

    def allowance(self, inputs: Tensor) -> Tensor:
        """Return how much of each input's margin is put down to rounding.

        Rounding may have swollen the margin at this input, and may shrink it at the changed one.
        """
        distances = (inputs - self.sample).flatten(1).float().square().sum(1).sqrt()
        return 2 * (self.error + self.error_rate * distances)

    def _radii(self, logits: Tensor, allowance: Tensor) -> Tensor:
        best, labels = logits.max(1, keepdim=True)
        closeness = self.rows[labels[:, 0]] @ self.rows.T
        distances = (self.squares[labels] + self.squares - 2 * closeness).clamp(min=0).sqrt()
        slopes = distances * (self.bound * self.scale * (1 + 8 * _EPSILON)) + (self.error_rate + _TINY)
        radii = ((best - logits).float() - allowance[:, None]) / slopes
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels
        radii = radii.masked_fill(is_label, math.inf)
        # A comparison with NaN is false, so overflow proves nothing.
        return torch.where((radii > 0) & (best < math.inf), radii, 0).amin(1)


@torch.no_grad()
def certify(model: nn.Module, inputs: Tensor, *, batch_size: int = 256) -> tuple[Tensor, Tensor]:
    """Return each input's label, and an L2 radius: no shorter change of the input alters the label.

    The model runs in evaluation mode. The radius is in the units of ``inputs``, so for radii in pixels
    give a model that includes its normalisation. For many calls, make a :class:`CertifiedModel` once.

    >>> model = nn.Linear(2, 2, bias=False)
    >>> model.weight.data = torch.eye(2)
    >>> labels, radii = certify(model, torch.tensor([[0.0, 1]]))
    >>> labels.item(), round(radii.item(), 3)
    (1, 0.707)
    """
    check_batch(inputs)
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    certified = CertifiedModel(model, inputs.shape[1:])
    labels, radii = [], []
    for batch in inputs.split(batch_size):
        logits, batch_radii = certified(batch.to(certified.sample.device))
        labels.append(logits.argmax(1))
        radii.append(batch_radii)
    return torch.cat(labels).to(inputs.device), torch.cat(radii).to(inputs.device)


def _frozen_copy(model: nn.Module) -> nn.Module:
    check_materialised(model)
    # The older weight_norm and spectral_norm keep a computed weight, which torch refuses to copy.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return with_linear_heads(copy.deepcopy(model, computed)).requires_grad_(False)


def _refuse_loading(*_: object) -> None:
    raise InputError(
        "A certificate holds for the weights that it was made from. Load the model, then certify."
    )


def _check_scores(ids: Tensor) -> None:
    if ids.ndim != 2 or ids.shape[1] < 2:
        raise InputError(f"Expected scores for two or more classes, not of shape {list(ids.shape[1:])}.")
    if samples_of(ids, [1]).flatten().tolist() != [1, 2]:
        raise InputError("Each row of the model's scores must depend on that sample, and on no other.")


def _distance_terms(rows: Tensor | None, classes: int) -> tuple[Tensor, Tensor, float]:
    """Return ``a``, ``s`` and ``c`` with ``‖w_i − w_j‖² ≤ c²·(s_i + s_j − 2·a_i·a_j)``, even in float32."""
    if rows is None:  # Each score is its own feature, so every distance is √2.
        return torch.zeros(classes, 1, device="cpu"), torch.ones(classes, device="cpu"), 1.0
    rows = rows - rows.mean(0)
    scale = rows.abs().max().item() or 1.0
    rows = rows / scale
    return rows, rows.square().sum(1) * (1 + (rows.shape[1] + 16) * _EPSILON), scale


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
