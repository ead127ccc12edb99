"""A classifier whose class weights are fixed codes."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32, to_float64
from orthokit._core.isolation import no_autocast
from orthokit.codes import codebook
from orthokit.operators import HeadModule


class CodeHead(HeadModule):
    """Score each class as ``-sharpness * mean((latent - code)**2)``.

    Codes have one norm, so the softmax is that of ``codes @ latent``, scaled. The scores are at least
    float32, whatever autocast says, and the codes are never trained or rounded.

    Args:
        in_features: The width of the input, ``(..., in_features)``.
        num_classes: The width of the output.
        length, family, seed: Passed to :func:`orthokit.codebook`.
        sharpness: How confident a perfect latent is. The default grows with ``ln(num_classes)``.
        project: Whether a learned linear map makes the latent. If not, the input is the latent.
        codes: Your own ``(num_classes, length)`` codes, in place of a codebook.

    >>> head = CodeHead(4, 3, family="hadamard", project=False, sharpness=1.0)
    >>> head(head.codes[0]).abs().tolist()
    [0.0, 2.0, 2.0]

    Saadeldin and Mac Namee, "Orthogonal Classification Layer with Kasami Sequences", ICTAI 2021.
    """

    codes: Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        length: int | None = None,
        family: str = "auto",
        sharpness: float | None = None,
        project: bool = True,
        seed: int = 0,
        codes: Tensor | None = None,
    ) -> None:
        super().__init__()
        if in_features < 1:
            raise InputError(f"A code head needs at least one input feature, not {in_features}.")
        if codes is None:
            codes = codebook(num_classes, length if project or length else in_features, family, seed)
        if codes.ndim != 2 or len(codes) != num_classes or not codes.numel():
            raise InputError(f"Expected one code for each of {num_classes} classes, not {list(codes.shape)}.")
        self.in_features, self.out_features, self.length = in_features, num_classes, codes.shape[1]
        if not project and self.length != in_features:
            raise InputError(
                f"Without a projection, codes of length {self.length} cannot be compared with "
                f"{in_features} features. Use project=True, or codes of length {in_features}."
            )
        self.sharpness = default_sharpness(num_classes) if sharpness is None else float(sharpness)
        if not 0 < self.sharpness < math.inf:
            raise InputError(f"sharpness must be positive and finite, not {sharpness}.")
        self.projection = nn.Linear(in_features, self.length) if project else None
        device = torch.get_default_device()
        self.register_buffer("codes", codes.detach().to(device, torch.float32, copy=True))
        # A buffer on the meta device has no values, so keep them for when it gets memory.
        self._parked_codes = codes.detach().float() if device.type == "meta" else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start with a small latent, so that all classes begin about equally likely."""
        if self.projection is not None:
            deviation = 0.1 * math.sqrt(self.length / self.in_features) / self.sharpness
            self.projection.weight.normal_(0, min(deviation, self.in_features**-0.5))
            self.projection.bias.zero_()

    def latent(self, features: Tensor) -> Tensor:
        """Return what the head compares with its codes: ``(..., length)``, in at least float32."""
        dtype = at_least_float32(features.dtype)
        features = features.to(dtype)
        if self.projection is None:
            return features
        with no_autocast(features.device):
            return linear(features, self.projection.weight.to(dtype), self.projection.bias.to(dtype))

    def forward(self, features: Tensor) -> Tensor:
        latent = self.latent(features)
        codes = self.codes.to(latent.dtype)
        with no_autocast(latent.device):
            # The expanded square needs memory for each class, not for each chip of each class.
            closeness = linear(2 * latent, codes, -torch.linalg.vector_norm(codes, dim=1).square())
            closeness = closeness - latent.square().sum(-1, keepdim=True)
        return closeness.clamp(max=0) * (self.sharpness / self.length)

    @torch.no_grad()
    def to_linear(self) -> nn.Linear:
        """Return a plain layer with the same softmax."""
        codes, scale = to_float64(self.codes), self.sharpness / self.length
        norms = codes.square().sum(1)
        weight, bias = 2 * scale * codes, scale * (norms.mean() - norms)
        if self.projection is not None:
            bias = bias + weight @ to_float64(self.projection.bias)
            weight = weight @ to_float64(self.projection.weight)
        dtype = self._dtype if self.projection is None else self.projection.weight.dtype
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight, layer.bias = (
            nn.Parameter(part.to(dtype).to(self.codes.device)) for part in (weight, bias)
        )
        return layer.train(self.training)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, length={self.length}, sharpness={self.sharpness:.3g}"
        )

    _dtype = torch.float32
    """The type that the model was last converted to, which the codes do not follow below float32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move, but not a conversion that would round the codes or leave them uninitialised."""
        codes = self._parked_codes if self.codes.is_meta and self._parked_codes is not None else self.codes
        self._dtype = fn(self.codes.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(fn, recurse)
        moved = self.codes
        self._parked_codes = codes if moved.is_meta else None
        self.codes = codes.to(moved.device, at_least_float32(moved.dtype))
        return self


def default_sharpness(num_classes: int) -> float:
    """Return the sharpness at which a latent on an orthogonal code is 99% sure of it."""
    return math.log(99 * (num_classes - 1)) / 2
