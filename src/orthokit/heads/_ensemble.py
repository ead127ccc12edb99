"""Independent networks that each learn one slice of the class codes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit.codes import codebook, default_length
from orthokit.heads._attach import attach_code_head
from orthokit.operators import scores_of


class CodeEnsemble(nn.Module):
    """Give each model a code head on its own slice of one codebook, and score with the whole code.

    Train each of ``members`` alone, with ``CodeLoss(member)``; the paper's proposal is ``beta=1``. The
    ensemble's scores are those of one head on the members' latents side by side. Other arguments are
    as for :func:`attach_code_head`.

    >>> models = [nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10)) for _ in range(4)]
    >>> ensemble = CodeEnsemble(models, num_classes=10, length=64)
    >>> ensemble.members[0][2].codes.shape, ensemble(torch.ones(5, 8)).shape
    (torch.Size([10, 16]), torch.Size([5, 10]))
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        num_classes: int,
        example: Any = None,
        *,
        length: int | None = None,
        family: str = "auto",
        seed: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__()
        length = length or joint_length(num_classes, family, len(models))
        codes = codebook(num_classes, length, family, seed)
        if not 1 <= len(set(models)) == len(models) <= length:
            raise InputError(f"Codes of length {length} can be shared among 1 to {length} separate models.")
        # Neighbouring chips of structured codes repeat across classes, so deal the chips at random.
        slices = torch.randperm(length, generator=torch.Generator().manual_seed(seed)).tensor_split(
            len(models)
        )
        self.member_weights = [len(chips) / length for chips in slices]
        self.members = nn.ModuleList(
            attach_code_head(model, num_classes, example, codes=codes[:, chips], **settings)
            for model, chips in zip(models, slices, strict=True)
        )

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        # A mean squared distance over the whole code is the weighted mean of those over its slices.
        parts = zip(self.member_weights, self.members, strict=True)
        return torch.stack([weight * scores_of(member(*args, **kwargs))[0] for weight, member in parts]).sum(
            0
        )


def joint_length(num_classes: int, family: str, members: int) -> int:
    """Return a code length at which each member's slice is about as long as a lone head's code."""
    length = default_length(num_classes, family)
    return length * 2 ** (members - 1).bit_length() if family == "auto" else length
