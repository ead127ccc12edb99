"""The largest singular value of a layer with its own padding, without its matrix."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.hardware import at_least_float32, float64_device
from orthokit._core.isolation import no_autocast, observable
from orthokit.analysis._spectrum import singular_values
from orthokit.operators import Action, Size, check_memory

_DENSE_ENTRIES = 2**16
_CHECK_EVERY = 8


def operator_norm(layer: nn.Module, input_size: Size = (), *, tolerance: float = 1e-3) -> Tensor:
    """Return the layer's spectral norm, its largest singular value, at this spatial size and without bias.

    Every padding mode is honoured. The value comes from below, to within a relative ``tolerance``, so
    it is an estimate and no certificate.

    >>> layer = nn.Conv2d(8, 8, 1, groups=8)
    >>> round(operator_norm(layer.apply(lambda _: nn.init.constant_(layer.weight, 2)), (99, 99)).item(), 4)
    2.0
    """
    if not 1e-12 <= tolerance < 1:
        raise InputError(f"tolerance must be from 1e-12 to below 1, not {tolerance}.")
    action = Action(layer, input_size)
    action.size = _large_enough(action, tolerance)
    counts, device = (math.prod(action.input_shape), action.output_count()), action.weight.device
    weight = action.weight.to(float64_device(device))
    if not weight.any():
        return action.weight.sum().float()
    if math.prod(counts) <= _DENSE_ENTRIES:
        return singular_values(layer, action.size, exact=True)[0]
    # A GPU may round a float32 convolution to ten bits.
    dtype = torch.float32 if weight.is_cpu and tolerance >= 1e-5 else torch.float64
    check_memory(6 * max(counts) * dtype.itemsize, "Finding this layer's norm")
    scale = weight.abs().max().double()  # Squares of the weights themselves could overflow.
    with observable(), torch.enable_grad(), no_autocast(weight.device):
        action.weight = (weight / scale).to(dtype)
        start = torch.randn(
            1, *action.input_shape[1:], action.input_shape[0], generator=torch.Generator(), device="cpu"
        )
        start = start.to(weight.device, dtype).movedim(-1, 1)  # Channels last, which is quicker.
        image = action(probe := start.clone().requires_grad_())

        def gram(vector: Tensor) -> Tensor:
            return torch.autograd.grad(image, probe, action(vector), retain_graph=True)[0]

        top = _largest_eigenvalue(gram, start, tolerance)
    return (scale * math.sqrt(top)).to(at_least_float32(weight.dtype)).to(device)


def _large_enough(action: Action, tolerance: float) -> tuple[int, ...]:
    """Shorten long axes. On ``n`` positions, a kernel of reach ``h`` is within ``(πh/n)²/2`` of its limit."""
    sizes, layer = [], action.layer
    for axis, size in enumerate(action.size):
        reach, stride = (layer.kernel_size[axis] - 1) * layer.dilation[axis] / 2, layer.stride[axis]
        padding = 0 if isinstance(layer.padding, str) else layer.padding[axis]
        enough = math.ceil(math.pi * reach * math.sqrt(2 * len(action.size) / tolerance)) + 4 * (
            stride + padding
        )
        # Whole strides are dropped, so that the far edge meets the kernel as it did.
        sizes.append(size - max(0, size - enough) // stride * stride)
    return tuple(sizes)


def _largest_eigenvalue(apply: Callable[[Tensor], Tensor], start: Tensor, tolerance: float) -> float:
    """Lanczos's recurrence. Its vectors drift from orthogonal, which does the largest value no harm.

    A convolution's largest values crowd together, so a residual, which ARPACK waits for, falls far more
    slowly than the value settles. We stop once the second half of the steps has added almost nothing.
    """
    vector, previous = start / start.square().sum().sqrt(), torch.zeros_like(start)
    diagonal, beside, tops = [], [0.0], {}
    for step in itertools.count(1):
        result = apply(vector).sub_(previous, alpha=beside[-1])
        diagonal.append((result * vector).sum().item())
        beside.append(result.sub_(vector, alpha=diagonal[-1]).square().sum().sqrt().item())
        exhausted = beside[-1] <= 10 * torch.finfo(start.dtype).eps * max(diagonal)
        if exhausted or step % _CHECK_EVERY == 0:
            band = [
                torch.tensor(part, dtype=torch.float64, device="cpu") for part in (diagonal, beside[1:-1])
            ]
            tops[step] = top = torch.linalg.eigvalsh(band[0].diag() + band[1].diag(-1))[-1].item()
            earlier = tops.get(step // (2 * _CHECK_EVERY) * _CHECK_EVERY, 0)
            if exhausted or (step > 3 * _CHECK_EVERY and top - earlier <= tolerance * top):
                break
        vector, previous = result.div_(beside[-1]), vector
    return max(top, 0.0)
