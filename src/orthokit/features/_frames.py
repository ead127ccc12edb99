"""Three numbers that tell a failed frame from a picture, which a small network's features may not."""

import torch
from torch import Tensor

_EXTREME = 0.001  # The fraction of training images that may be failed frames themselves.
_FAINTER = 0.25
_ROUGH, _ROUGHER = 0.6, 1.2  # Noise has a roughness of 1, and about 0.75 once it is scaled down.


def frame_statistics(pixels: Tensor) -> Tensor:
    """Return the contrast, colourfulness and roughness of ``(images, height, width, channels)`` pixels.

    Contrast is the standard deviation over places, and colourfulness that over channels. Roughness is one
    less the correlation of neighbouring pixels. Give pixels before any normalising or enlarging.

    >>> frame_statistics(torch.full((1, 8, 8, 3), 200)).tolist()
    [[0.0, 0.0, 0.0]]
    """
    pixels = pixels.float()
    # Differences from one pixel or channel are exactly zero in a blank or grey frame, where a mean rounds.
    places, colours = pixels - pixels[:, :1, :1], pixels - pixels[..., :1]
    variance = _mean_square(places - places.mean((1, 2), keepdim=True))
    colour = _mean_square(colours - colours.mean(3, keepdim=True))
    steps = [_mean_square(pixels.diff(dim=axis)) for axis in (1, 2) if pixels.shape[axis] > 1] or [variance]
    roughness = torch.stack(steps).mean(0) / (2 * variance).clamp_min(1e-30)
    return torch.stack([variance.sqrt(), colour.sqrt(), roughness], 1)


def frame_limits(frames: Tensor) -> Tensor:
    """Return the least contrast and colourfulness, and the most roughness, that are like these frames'."""
    ordered, extreme = frames.sort(0).values, int(_EXTREME * len(frames))
    return torch.cat([_FAINTER * ordered[extreme, :2], (_ROUGHER * ordered[~extreme, 2:]).clamp_min(_ROUGH)])


def outside_limits(frames: Tensor, limits: Tensor) -> Tensor:
    """Return which frames are blank, colourless or noise, as the training images were not."""
    return (frames[:, 0] < limits[0]) | (frames[:, 1] < limits[1]) | (frames[:, 2] > limits[2])


def _mean_square(values: Tensor) -> Tensor:
    return values.square().mean((1, 2, 3))
