"""Batches made on the device that holds the images, with one random draw for each image."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate


class Normaliser(nn.Module):
    """Turn pixels into a model's input: float32, channels-last, standardised, and enlarged to ``size``."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], size: Sequence[int]) -> None:
        super().__init__()
        self.size = tuple(size)
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)))
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std))

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = torch.addcmul(self.shift, pixels.float(), self.scale).movedim(3, 1)
        return inputs if inputs.shape[2:] == self.size else interpolate(inputs, self.size, mode="bilinear")


def shuffled_batches(count: int, batch_size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Deal all rows into batches of nearly equal size, so that batch norm never gets a single image."""
    return torch.randperm(count, device=device).tensor_split(batch_count(count, batch_size))


def batch_count(count: int, batch_size: int) -> int:
    """Return how many batches an epoch has."""
    return min(math.ceil(count / batch_size), count // 2)


def augment(pixels: Tensor, rows: Tensor, shift: int, flip: bool) -> Tensor:
    """Return ``pixels[rows]``, each image moved by up to ``shift`` pixels and perhaps mirrored.

    Edges repeat. Choosing, moving and mirroring are all one gather.
    """
    if not (shift or flip):
        return pixels[rows]
    _, height, width, channels = pixels.shape
    down, right = torch.randint(-shift, shift + 1, (2, len(rows), 1), device=rows.device)
    lines = (torch.arange(height, device=rows.device) + down).clamp_(0, height - 1)
    columns = (torch.arange(width, device=rows.device) + right).clamp_(0, width - 1)
    if flip:
        columns = torch.where(torch.rand(len(rows), 1, device=rows.device) < 0.5, columns.flip(1), columns)
    places = ((rows[:, None] * height + lines) * width)[:, :, None] + columns[:, None]
    return pixels.reshape(-1, channels).index_select(0, places.flatten()).view(-1, height, width, channels)
