"""A white-box L2 attack: projected gradient descent on the margin."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of, observing
from orthokit.operators import scores_of


def pgd_attack(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    radius: float | Tensor,
    *,
    steps: int = 50,
    restarts: int = 4,
    bounds: tuple[float, float] | None = None,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Search within an L2 radius of each input for one that is not given its label.

    The first run starts at the input and lowers the margin over all other classes. Each restart begins at
    a random point, and aims at one class, from the likeliest down. ``radius`` is one number, or one for
    each input. Returns the inputs with the lowest margins, and whether each of them fools the model.

    >>> model = nn.Linear(2, 2, bias=False)
    >>> model.weight.data = torch.eye(2)
    >>> inputs = torch.tensor([[1.0, 0], [1.0, 0]])
    >>> pgd_attack(model, inputs, torch.tensor([0, 0]), torch.tensor([0.70, 0.71]))[1].tolist()
    [False, True]

    Madry and others, "Towards Deep Learning Models Resistant to Adversarial Attacks", ICLR 2018.
    """
    if steps < 1 or restarts < 0:
        raise InputError(f"steps must be at least 1 and restarts at least 0, not {steps} and {restarts}.")
    if bounds and not bounds[0] <= inputs.min() <= inputs.max() <= bounds[1]:
        raise InputError(f"The inputs must lie within bounds={bounds}. Scale them, or set the bounds.")
    with observing(model):
        clean = inputs.detach().flatten(1).to(device_of(model), copy=True)
        labels = labels.to(clean.device, copy=True)[:, None]
        radii = torch.as_tensor(radius).to(clean).expand(len(clean))[:, None]
        if not (radii.isfinite() & (radii >= 0)).all():
            raise InputError("Each radius must be finite and not negative.")

        def margins(flat: Tensor) -> Tensor:
            scores = scores_of(model(flat.view(inputs.shape).clone()))[0]
            return (scores.gather(1, labels) - scores).scatter(1, labels, math.inf)

        def projected(change: Tensor) -> Tensor:
            lengths = change.norm(dim=1, keepdim=True)
            moved = clean.addcmul(change, torch.where(lengths > radii, radii / lengths, 1))
            return moved.clamp_(*bounds) if bounds else moved

        best, (lowest, rivals) = clean.clone(), margins(clean).sort(1)
        lowest, generator = lowest[:, :1], torch.Generator().manual_seed(seed)
        for run in range(restarts + 1):
            noise = torch.randn(clean.shape, generator=generator, device="cpu").to(clean)
            current = projected(normalize(noise) * radii / 2) if run else clean
            target = rivals[:, (run - 1) % (rivals.shape[1] - 1), None]
            for step in range(steps + 1):
                with torch.set_grad_enabled(step < steps):
                    gaps = margins(current := current.detach().requires_grad_())
                    margin = gaps.amin(1, keepdim=True)
                    aim = (gaps.gather(1, target) if run else margin).sum()
                torch.where(margin < lowest, current, best, out=best)
                lowest = lowest.minimum(margin)
                if step < steps:
                    (gradient,) = torch.autograd.grad(aim, current)
                    length = radii * (1 + math.cos(math.pi * step / steps)) / 2
                    scale = length / gradient.norm(dim=1, keepdim=True).clamp(min=1e-30)
                    current = projected((current - clean).addcmul_(gradient, scale, value=-1))
    return best.view(inputs.shape).to(inputs.device), (lowest[:, 0] < 0).to(inputs.device)
