"""The network of a certified run: orthogonal matrices over patches, so its Lipschitz bound is 1."""

import math

from torch import nn

from orthokit.nn import BatchCentre, MaxMin, Patchify

CERTIFIED = "certified"

# Each stage's most positions a side, its channels and its layers.
_STAGES = ((8, 64, 1), (4, 192, 1), (2, 256, 1), (1, 256, 1))


def certified_network(input_shape: tuple[int, int, int], classes: int, width: float = 1.0) -> nn.Sequential:
    """Return the network, already orthogonal. It cuts any image into a grid of at most 8×8 patches."""
    channels, *size = input_shape
    layers: list[nn.Module] = []
    for stage, (grid, outputs, depth) in enumerate(_STAGES):
        patch = [math.ceil(side / grid) for side in size]
        size = [math.ceil(side / step) for side, step in zip(size, patch, strict=True)]
        layers.append(Patchify((patch[0], patch[1]), dim=-1 if stage else 1))
        channels *= math.prod(patch)
        for _ in range(depth):
            inputs, channels = channels, 16 * max(1, round(outputs * width / 16))
            layers += _block(inputs, channels)
    head = nn.Linear(channels, classes)
    nn.init.orthogonal_(head.weight)
    nn.init.zeros_(head.bias)
    return nn.Sequential(*layers, nn.Flatten(), BatchCentre(channels), head)


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    layer = nn.Linear(inputs, outputs, bias=False)
    (nn.init.eye_ if inputs == outputs else nn.init.orthogonal_)(layer.weight)
    return [layer, BatchCentre(outputs, dim=-1), MaxMin(dim=-1)]
