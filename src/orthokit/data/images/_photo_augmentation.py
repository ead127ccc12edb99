"""Stronger augmentation for photos, a whole batch at a time and with its own draw for each image."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

_SMALLEST_AREA, _WIDEST_ASPECT, _LARGEST_TURN, _JITTER = 0.5, 4 / 3, math.radians(10), 0.25


def photo_augmentation(images: Tensor) -> Tensor:
    """Crop, turn and recolour ``(N, C, H, W)`` images from 0 to 1. None is mirrored, and hues are kept."""
    draws = 2 * torch.rand(8, len(images), device=images.device) - 1
    area, aspect, turn, across, down = draws[:5]
    side = ((1 + _SMALLEST_AREA + (1 - _SMALLEST_AREA) * area) / 2).sqrt()
    width, height = ((side * _WIDEST_ASPECT ** (sign * aspect / 2)).clamp_max(1) for sign in (1, -1))
    cos, sin = (_LARGEST_TURN * turn).cos(), (_LARGEST_TURN * turn).sin()
    ratio = images.shape[2] / images.shape[3]  # The grid runs from -1 to 1 on both axes.
    rows = (width * cos, -height * sin * ratio, (1 - width) * across)
    rows += (width * sin / ratio, height * cos, (1 - height) * down)  # type: ignore[assignment]
    grid = affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    images = grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    brightness, contrast, saturation = 1 + _JITTER * draws[5:, :, None, None, None]
    grey = images.mean(1, keepdim=True)
    images = grey.mean((2, 3), keepdim=True).lerp(grey.lerp(images, saturation), contrast)
    return (images * brightness).clamp(0, 1)
