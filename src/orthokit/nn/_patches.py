"""Downsampling that discards nothing."""

from torch import Tensor, nn
from torch.nn.functional import pad

from orthokit._core.errors import InputError


class Patchify(nn.Module):
    """Turns each patch of an image into one position, with its channels last for ``nn.Linear`` to mix.

    The result is ``(batch, rows, columns, size[0] * size[1] * channels)``. Edges are padded with zeros up
    to whole patches. With a ``Linear`` after it, it is a convolution whose stride is its kernel size,
    which is orthogonal just when that matrix is.

    Args:
        size: A patch's side, or its height and width.
        dim: The axis of the input's channels: 1, or -1 for the output of an earlier ``Patchify``.

    >>> import torch
    >>> Patchify(4)(torch.zeros(5, 3, 32, 30)).shape
    torch.Size([5, 8, 8, 48])
    """

    def __init__(self, size: int | tuple[int, int], dim: int = 1) -> None:
        super().__init__()
        self.size, self.dim = (size, size) if isinstance(size, int) else size, dim
        if min(self.size) < 1:
            raise InputError(f"A patch is at least 1 pixel a side, not {size}.")

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 4:
            raise InputError(f"Patchify takes a batch of images with 4 dimensions, not {list(inputs.shape)}.")
        images, (height, width) = inputs.movedim(self.dim, -1), self.size
        below, right = -images.shape[1] % height, -images.shape[2] % width
        if below or right:
            images = pad(images, (0, 0, right // 2, right - right // 2, below // 2, below - below // 2))
        return images.unflatten(2, (-1, width)).unflatten(1, (-1, height)).transpose(2, 3).flatten(3)

    def extra_repr(self) -> str:
        return f"{self.size}, dim={self.dim}"
