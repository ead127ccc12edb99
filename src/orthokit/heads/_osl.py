"""The orthogonal softmax layer, the code head's closest rival."""

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit.operators import HeadModule


class OSLHead(HeadModule):
    """A learned classifier in which each class reads its own ``in_features // num_classes`` features.

    The class weights never overlap, so they stay orthogonal. Only those weights are stored.

    >>> OSLHead(64, 10)(torch.ones(5, 64)).shape
    torch.Size([5, 10])
    """

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        if num_classes < 1:
            raise InputError(f"An OSL head needs at least one class, not {num_classes}.")
        if in_features < num_classes:
            raise InputError(
                f"An OSL head needs a feature for each of {num_classes} classes, and has {in_features}. "
                "Use a wider model, or a code head."
            )
        self.in_features, self.out_features = in_features, num_classes
        block = in_features // num_classes
        self.weight = nn.Parameter(torch.empty(num_classes, block).uniform_(-(block**-0.5), block**-0.5))

    def forward(self, features: Tensor) -> Tensor:
        blocks = features[..., : self.weight.numel()].unflatten(-1, self.weight.shape)
        return (blocks * self.weight).sum(-1)

    @torch.no_grad()
    def to_linear(self) -> nn.Linear:
        """Return a plain layer with the same output."""
        unread = self.in_features - self.weight.numel()
        layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        layer.weight = nn.Parameter(nn.functional.pad(torch.block_diag(*self.weight), (0, unread)))
        return layer.train(self.training)
