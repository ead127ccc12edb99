"""The numbers that say which operator a weight tensor stands for."""

import math
from typing import NamedTuple

from torch import nn

from orthokit._core.errors import InputError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYERS = (nn.Linear, *CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
Layer = nn.Linear | nn.modules.conv._ConvNd


class Geometry(NamedTuple):
    """A convolution with a weight of shape ``(groups * outputs, inputs, *kernel)``.

    A linear layer has no spatial axes. A transposed layer stands for its adjoint, the convolution
    with the same weight. Dilation ``r`` at stride ``S`` meets the same pairs of taps as no dilation
    at stride ``S / gcd(S, r)``, and that is the ``stride`` kept here.
    """

    groups: int
    outputs: int
    inputs: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, layer: nn.Module) -> "Geometry":
        """Return the geometry of a linear, convolutional or transposed layer."""
        if not isinstance(layer, LAYERS):
            raise InputError(
                f"Expected a Linear, Conv or ConvTranspose layer, not {type(layer).__name__}. "
                "For a whole model, use OrthogonalityPenalty."
            )
        outputs, inputs, *kernel = layer.weight.shape
        if isinstance(layer, nn.Linear):
            return cls(1, outputs, inputs, (), ())
        stride = tuple(s // math.gcd(s, r) for s, r in zip(layer.stride, layer.dilation, strict=True))
        return cls(layer.groups, outputs // layer.groups, inputs, tuple(kernel), stride)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the layer's weight."""
        return (self.groups * self.outputs, self.inputs, *self.kernel)

    @property
    def phases(self) -> tuple[int, ...]:
        """How many of the stride's offsets the kernel reads, on each axis."""
        return tuple(map(min, self.stride, self.kernel))

    @property
    def taps(self) -> tuple[int, ...]:
        """The kernel's size once its phases count as input channels and its stride is 1."""
        return tuple(-(-size // step) for size, step in zip(self.kernel, self.stride, strict=True))

    @property
    def columns(self) -> int:
        """A group's input channels, once phases count as channels."""
        return self.inputs * math.prod(self.phases)

    @property
    def is_depthwise(self) -> bool:
        """Whether each filter reads one channel of several."""
        return self.groups > 1 and self.inputs == 1

    def flattened(self) -> "Geometry":
        """Return the geometry that reads each group's kernel as one plain matrix."""
        return self._replace(stride=self.kernel)
