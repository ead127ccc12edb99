"""The loss of a code head: cross-entropy, and the distance from the latent to the true code."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32
from orthokit.heads._code_head import CodeHead
from orthokit.operators import scores_of

DEFAULT_BETA = 0.2
# A rare class's few samples are soon fitted, so it needs more than the inverse of its count to keep up.
_RARITY_POWER = 1.4
# The ratio of counts is capped here, or a lone sample would swamp its batch.
_RAREST = 100
_NOT_DISTANCES = ("LogSoftmaxBackward", "SoftmaxBackward", "ReluBackward", "SigmoidBackward")


class CodeLoss(nn.Module):
    """``(1 - beta) * cross_entropy + beta * sqrt(mean((latent - code)**2))``, read from a head's scores.

    It is called as ``nn.CrossEntropyLoss`` is, and also takes tuples with auxiliary scores and outputs
    with ``.logits``. Both terms are linear in the target, so ``weight``, ``label_smoothing``, soft
    targets, ``ignore_index`` and ``reduction`` mean the same in each. A batch with no targets gives 0.

    Args:
        model: A :class:`CodeHead`, or a model that holds some. It is not kept.
        beta: The weight of the distance term, from 0 to 1.
        root: Whether the root is taken for each ``sample`` or once for the ``batch``.
        class_counts: How many training samples each class has. The distance term then weighs rare
            classes up, so that it does not starve them.
        logit_adjustment: Add this many times the log of the class counts to the scores in the
            cross-entropy. At 1, the model learns to predict for equally common classes. Label
            smoothing then follows the counts in the same way.
        auxiliary_weight: The weight of each auxiliary output's loss.

    >>> head = CodeHead(4, 3, family="hadamard", project=False)
    >>> CodeLoss(head, beta=1.0)(head(torch.zeros(2, 4)), torch.tensor([0, 2])).item()
    1.0
    """

    weight: Tensor | None
    offsets: Tensor | None
    rarity: Tensor | None

    def __init__(
        self,
        model: nn.Module,
        beta: float = DEFAULT_BETA,
        *,
        weight: Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        reduction: Literal["mean", "sum", "none"] = "mean",
        root: Literal["sample", "batch"] = "sample",
        class_counts: Tensor | Sequence[int] | None = None,
        logit_adjustment: float = 0.0,
        auxiliary_weight: float = 0.3,
    ) -> None:
        super().__init__()
        heads = {
            (head.out_features, head.sharpness) for head in model.modules() if isinstance(head, CodeHead)
        }
        if len(heads) != 1:
            raise InputError(
                "CodeLoss needs a model whose code heads agree in classes and sharpness. "
                "Call attach_code_head first, or pass the one head that this loss is for."
            )
        self.num_classes, self.sharpness = heads.pop()
        if not (0 <= beta <= 1 and 0 <= label_smoothing <= 1):
            raise InputError(f"beta and label_smoothing lie in [0, 1], unlike {beta} and {label_smoothing}.")
        if reduction not in ("mean", "sum", "none") or root not in ("sample", "batch"):
            raise InputError(
                f"reduction is mean, sum or none and root is sample or batch, not {reduction!r} and {root!r}."
            )
        if root == "batch" and reduction == "none":
            raise InputError('One root for the batch has no value for each sample. Use root="sample".')
        if logit_adjustment and class_counts is None:
            raise InputError("logit_adjustment needs class_counts.")
        self.beta, self.label_smoothing, self.ignore_index = beta, label_smoothing, ignore_index
        self.reduction, self.root, self.auxiliary_weight = reduction, root, auxiliary_weight
        offsets = rarity = None
        if class_counts is not None:
            counts = self._per_class("class_counts", class_counts).clamp_min(1)
            offsets = logit_adjustment * (counts / counts.mean()).log()
            rarity = (counts.max() / counts).clamp_max(_RAREST) ** _RARITY_POWER
            rarity = rarity * counts.sum() / (rarity @ counts)
        self.register_buffer("weight", None if weight is None else self._per_class("weight", weight))
        self.register_buffer("offsets", offsets)
        self.register_buffer("rarity", rarity)

    def forward(self, output: Any, target: Tensor, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        """Return the loss. A mean divides by ``num_items_in_batch`` if it is given.

        That is the number of entries of the targets, other than ignored ones, in all the batches whose
        gradients are accumulated. A Hugging Face ``Trainer`` passes it to its ``compute_loss_func``.
        """
        main, *auxiliary = (self._loss(scores, target, num_items_in_batch) for scores in scores_of(output))
        return main + self.auxiliary_weight * sum(auxiliary) if auxiliary else main

    def _loss(self, scores: Tensor, target: Tensor, items: Tensor | int | None) -> Tensor:
        soft = target.is_floating_point()
        if scores.ndim > 2:
            scores, target = scores.movedim(1, -1), target.movedim(1, -1) if soft else target
        self._check(scores, target, soft)
        scores = scores.to(at_least_float32(scores.dtype))
        weights, count = self._target_weights(scores, target, soft)
        divisor = count
        if items is not None:
            divisor = torch.as_tensor(items).to(scores).clamp_min(1) / (self.num_classes if soft else 1)
        adjusted = scores if self.offsets is None else scores + self.offsets.to(scores)
        cross_entropy = -(weights * adjusted.log_softmax(-1)).sum(-1)
        if self.rarity is not None:
            weights = weights * self.rarity.to(scores)
        distances = scores / -self.sharpness
        if self.root == "batch":
            loss = (1 - self.beta) * cross_entropy.sum() / count
            loss = loss + self.beta * _root((weights * distances).sum() / count) * weights.any()
            return loss * count if self.reduction == "sum" else loss * (count / divisor)
        losses = (1 - self.beta) * cross_entropy + self.beta * (weights * _root(distances)).sum(-1)
        if self.reduction == "none":
            return losses
        return losses.sum() / divisor if self.reduction == "mean" else losses.sum()

    def _target_weights(self, scores: Tensor, target: Tensor, soft: bool) -> tuple[Tensor, Tensor | int]:
        """Return the weight of each class in each sample's loss, and what a mean divides by."""
        weight = scores.new_ones(self.num_classes) if self.weight is None else self.weight.to(scores)
        # Spread evenly, it would give a rare class more than its adjustment takes away, on every sample.
        offsets = torch.zeros_like(weight) if self.offsets is None else self.offsets.to(scores)
        spread = self.label_smoothing * offsets.softmax(0)
        if soft:
            weights = target.to(scores.dtype) * (1 - self.label_smoothing) + spread
            return weights * weight, max(1, scores.numel() // self.num_classes)
        target = target.long()[..., None]
        kept = target != self.ignore_index
        target = target * kept
        weights = torch.zeros_like(scores).scatter(-1, target, 1 - self.label_smoothing) + spread
        count = (weight[target] * kept).sum()
        return weights * kept * weight, torch.where(count > 0, count, 1)

    def _check(self, scores: Tensor, target: Tensor, soft: bool) -> None:
        if scores.shape[-1] != self.num_classes or target.shape != (
            scores.shape if soft else scores.shape[:-1]
        ):
            raise InputError(
                f"Scores {list(scores.shape)} (classes last) and targets {list(target.shape)} do not fit a "
                f"head of {self.num_classes} classes. Targets are integer labels, or one probability a class."
            )
        if torch.compiler.is_compiling():
            return
        # Reading a value would stall a GPU, so there only the autograd graph is looked at.
        if type(scores.grad_fn).__name__.startswith(_NOT_DISTANCES) or (scores.is_cpu and (scores > 0).any()):
            raise InputError(
                "These scores are not a code head's negative distances. Give CodeLoss the head's output "
                "as it is, with no softmax, activation, temperature or adjustment."
            )

    def _per_class(self, name: str, values: Tensor | Sequence[int]) -> Tensor:
        values = torch.as_tensor(values)
        if values.shape != (self.num_classes,):
            raise InputError(f"{name} needs one value for each of {self.num_classes} classes.")
        return values.to(at_least_float32(values.dtype))


def _root(squares: Tensor) -> Tensor:
    # Below the scores' own rounding, the root's derivative would be unbounded noise.
    return squares.clamp_min(torch.finfo(squares.dtype).eps).sqrt()
