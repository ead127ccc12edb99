"""Networks for small images. Saved models name them, so a network never changes once it is released."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn


class Shape(NamedTuple):
    """What a network is built for."""

    channels: int
    side: int
    """The shorter side of the input, in pixels."""
    classes: int
    width: float = 1.0

    def scaled(self, *channels: int) -> list[int]:
        """Return channel counts at this width."""
        return [max(4, round(count * self.width)) for count in channels]


def compact(shape: Shape) -> nn.Sequential:
    """A stem and three stages of two convolutions, each pooled early to save time."""
    inputs, *stages = shape.scaled(32, 64, 128, 192)
    layers: list[nn.Module] = [nn.Conv2d(shape.channels, inputs, 3, padding=1), nn.ReLU(inplace=True)]
    for stage, outputs in enumerate(stages):
        # Tiny images skip the first pools, so that the last stage still sees a few positions.
        pool = [nn.MaxPool2d(2, ceil_mode=True)] if shape.side >= 3 * 2 ** (3 - stage) else []
        layers += [_convolution(inputs, outputs), *pool, *_activation(outputs)]
        layers += [_convolution(outputs, outputs), *_activation(outputs)]
        inputs = outputs
    return nn.Sequential(*layers, *_classifier(inputs, shape.classes))


def swift(shape: Shape) -> nn.Sequential:
    """The default: a thin stem for ``from_data_`` to whiten, and three stages that are each pooled early.

    The design follows Keller Jordan's cifar10-airbench.
    """
    inputs = 8 * shape.channels
    layers: list[nn.Module] = [nn.Conv2d(shape.channels, inputs, min(2, shape.side)), nn.GELU()]
    for stage, outputs in enumerate(shape.scaled(64, 256, 256)):
        pool = [nn.MaxPool2d(2)] if shape.side >= 3 * 2 ** (3 - stage) else []
        layers += [_convolution(inputs, outputs), *pool, nn.BatchNorm2d(outputs, momentum=0.4), nn.GELU()]
        layers += [_convolution(outputs, outputs), nn.BatchNorm2d(outputs, momentum=0.4), nn.GELU()]
        inputs = outputs
    return nn.Sequential(*layers, _MeanAndMaximum(), nn.Linear(inputs, shape.classes))


class _MeanAndMaximum(nn.Module):
    """Pool over all positions. The mean does better on few images, and the maximum on many."""

    def forward(self, inputs: Tensor) -> Tensor:
        # amax finds its gradient by equality, which fails once a compiler recomputes bfloat16 more exactly.
        places = inputs.flatten(2)
        return (places.mean(2) + places.max(2).values) / 2


def ocl(shape: Shape) -> nn.Sequential:
    """The OCL paper's network. Its latent is as long as the shortest Kasami codes that fit, from 255 up."""
    inputs = shape.channels
    layers: list[nn.Module] = []
    for outputs in shape.scaled(64, 128, 256):
        layers += [_convolution(inputs, outputs), *_activation(outputs)]
        layers += [_convolution(outputs, outputs), *_activation(outputs), nn.MaxPool2d(2, ceil_mode=True)]
        inputs = outputs
    latent = 4 ** max(4, (shape.classes - 1).bit_length()) - 1
    return nn.Sequential(
        *layers, nn.Conv2d(inputs, latent, 1), nn.LeakyReLU(), *_classifier(latent, shape.classes)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(inputs, outputs, stride),
            *_activation(outputs),
            _convolution(outputs, outputs),
            nn.BatchNorm2d(outputs),
        )
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.shortcut = nn.Sequential(*(projection if stride > 1 else []))

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.branch(inputs) + self.shortcut(inputs)).relu_()


def cifar_resnet18(shape: Shape) -> nn.Sequential:
    """ResNet-18 as it is used on CIFAR: a 3×3 stem and no first pool."""
    stages = shape.scaled(64, 128, 256, 512)
    inputs = stages[0]
    layers = [_convolution(shape.channels, inputs), *_activation(inputs)]
    for stage, outputs in enumerate(stages):
        layers += [_Residual(inputs, outputs, 2 if stage else 1), _Residual(outputs, outputs, 1)]
        inputs = outputs
    return nn.Sequential(*layers, *_classifier(inputs, shape.classes))


NETWORKS: dict[str, Callable[[Shape], nn.Sequential]] = {
    "swift": swift,
    "compact": compact,
    "ocl": ocl,
    "cifar-resnet18": cifar_resnet18,
}


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def _activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def _classifier(features: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes)]
