"""Batches made on the training device, with one random draw for each image."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

Item = TypeVar("Item")


class Normaliser(nn.Module):
    """Turn pixels into a model's input: float32, standardised, and enlarged to ``size``."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], size: Sequence[int], channels_last: bool = True
    ) -> None:
        super().__init__()
        self.size, self.channels_last = tuple(size), channels_last
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)))
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std))

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = torch.addcmul(self.shift, pixels.float(), self.scale).movedim(3, 1)
        if inputs.shape[2:] != self.size:
            inputs = interpolate(inputs, self.size, mode="bilinear")
        return inputs if self.channels_last else inputs.clone(memory_format=torch.contiguous_format)


class Augmentation(NamedTuple):
    """How training images vary: moved by up to ``shift`` pixels, mirrored, and with a square blanked."""

    shift: int
    flip: bool
    cutout: int

    def apply(self, pixels: Tensor, draws: Tensor, blank: Tensor) -> Tensor:
        """Vary each image as its row of :func:`epoch_draws` says. Edges repeat."""
        count, height, width, channels = pixels.shape
        _, mirrored, down, right, top, left = draws.T[:, :, None]
        lines, columns = (torch.arange(size, device=pixels.device) for size in (height, width))
        if self.shift or self.flip:
            span = 2 * self.shift + 1
            from_lines = (lines + down % span - self.shift).clamp(0, height - 1)
            from_columns = (columns + right % span - self.shift).clamp(0, width - 1)
            if self.flip:
                from_columns = torch.where(mirrored > 0, width - 1 - from_columns, from_columns)
            starts = (torch.arange(count, device=pixels.device)[:, None] * height + from_lines) * width
            places = (starts[:, :, None] + from_columns[:, None]).flatten()
            pixels = pixels.reshape(-1, channels).index_select(0, places).view(pixels.shape)
        if self.cutout:
            lines = lines - top % height + self.cutout // 2
            columns = columns - left % width + self.cutout // 2
            across, along = ((place >= 0) & (place < self.cutout) for place in (lines, columns))
            pixels = torch.where((across[:, :, None] & along[:, None])[..., None], blank, pixels)
        return pixels


def batch_count(count: int, batch_size: int) -> int:
    """Return how many batches an epoch has. None has a single image, which batch norm would refuse."""
    return min(math.ceil(count / batch_size), count // 2)


def epoch_draws(count: int, batch_size: int, seed: int, epoch: int, device: torch.device) -> Tensor:
    """Return ``(batches, size, 6)`` numbers: each image's position, whether to mirror it, and four at random.

    They do not depend on the device, so a resumed run, or one shared among processes, sees the same images.
    Batches have one size, for which a few images come twice. An image is mirrored in every other epoch,
    which repeats less than a coin would (the idea is from Keller Jordan's cifar10-airbench).
    """

    def generator(*key: int) -> torch.Generator:
        return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))

    batches, random = batch_count(count, batch_size), generator(seed, 1, epoch)
    order = torch.randperm(count, generator=random, device="cpu")
    order = torch.cat([order, order[: -count % batches]])
    mirrored = (torch.randint(2, (count,), generator=generator(seed), device="cpu")[order] + epoch) % 2
    moves = torch.randint(2**24, (len(order), 4), generator=random, device="cpu")
    return torch.column_stack([order, mirrored, moves]).view(batches, -1, 6).to(device)


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, while a thread makes the next one."""
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, items, None)
        while (item := waiting.result()) is not None:
            waiting = pool.submit(next, items, None)
            yield item
