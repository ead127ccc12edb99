"""First-layer filters that whiten the input."""

import numpy as np
import torch
from torch import Tensor, nn

from orthokit._core.hardware import to_float64
from orthokit.operators import Layer

_PATCH_ENTRIES = 2**21
# Added to each variance, as a fraction of the largest, so that noise is not amplified without limit.
_FLOOR = 3e-3


def whiten(layer: Layer, inputs: Tensor) -> None:
    """Set the filters to the leading principal components of the layer's input, scaled to equal variance.

    Each comes with its negative, so that a ReLU after the layer loses nothing; a patch embedding has no
    ReLU, and takes every component before any negative. Any filters beyond those stay as they are.
    """
    patches = to_float64(_patches(layer, inputs))
    patches -= patches.mean(0)
    embeds = not isinstance(layer, nn.Linear) and layer.stride == layer.kernel_size and max(layer.stride) > 1
    count = min(len(layer.weight) if embeds else (len(layer.weight) + 1) // 2, *patches.shape)
    if patches.shape[1] <= 256:
        variances, components = (
            part.flip(-1)[..., :count] for part in torch.linalg.eigh(patches.T @ patches)
        )
    else:
        _, roots, components = torch.svd_lowrank(patches.float(), q=min(count + 8, *patches.shape), niter=2)
        variances, components = roots[:count].square(), components[:, :count]
    filters = (components * (variances + _FLOOR * variances[0]).rsqrt()).T
    filters = torch.cat([filters, -filters])[: len(layer.weight)]
    # Match the size of the filters that stay.
    filters *= layer.weight.float().square().mean().sqrt().to(filters.device) / filters.square().mean().sqrt()
    layer.weight[: len(filters)] = filters.view(-1, *layer.weight.shape[1:]).to(layer.weight)


def _patches(layer: Layer, inputs: Tensor) -> Tensor:
    """Return a random choice of the vectors that one filter is multiplied with."""
    windows = inputs.reshape(-1, inputs.shape[-1])
    axes = 0
    if not isinstance(layer, nn.Linear):
        windows, axes = inputs, len(layer.kernel_size)
        for axis, (size, dilation) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True), 2):
            extent = (size - 1) * dilation + 1
            if (short := extent - windows.shape[axis]) > 0:  # The layer's padding makes up for it.
                windows = nn.functional.pad(windows.movedim(axis, -1), (short, short)).movedim(-1, axis)
            windows = windows.unfold(axis, extent, layer.stride[axis - 2])[..., ::dilation]
        windows = windows.movedim(1, axes + 1)
    places = windows.shape[: axes + 1]
    count = max(len(inputs), _PATCH_ENTRIES // layer.weight[0].numel())
    chosen = (
        torch.arange(places.numel()) if places.numel() <= count else torch.randint(places.numel(), (count,))
    )
    # torch's unravel_index imports SymPy, which takes longer than all of this.
    return windows[tuple(map(torch.from_numpy, np.unravel_index(chosen.cpu().numpy(), places)))].flatten(1)
