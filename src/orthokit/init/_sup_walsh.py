"""Sup-Walsh: a short training on synthetic inputs, made by a support network from Walsh codes."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from orthokit._core.batches import Data
from orthokit._core.errors import InputError
from orthokit._core.isolation import BatchNorm, in_mode
from orthokit._core.progress import progress_bar
from orthokit.codes import codebook, walsh
from orthokit.heads import scores_of
from orthokit.init._projections import Projection, project
from orthokit.init._sample import draw
from orthokit.init._transaction import Model, is_trainable, transaction


class SupportNetwork(nn.Module):
    """Affine maps from a class's point to its Walsh row's width, the row as a mask, and one to the input."""

    rows: Tensor

    def __init__(self, width: int, rows: Tensor, input_shape: torch.Size) -> None:
        super().__init__()
        order = rows.shape[1]
        self.widen = nn.Sequential(nn.Linear(width, 4), nn.Linear(4, 8), nn.Linear(8, order))
        self.register_buffer("rows", rows)
        self.to_input = nn.Sequential(nn.Linear(order, input_shape.numel()), nn.Unflatten(1, input_shape))

    def forward(self, points: Tensor) -> Tensor:
        return self.to_input(self.widen(points) * self.rows)


def sup_walsh_(
    model: Model,
    data: Data,
    *,
    steps: int = 600,
    lr: float = 3e-5,
    projection: Projection = "tsne",
    perplexity: float = 5.0,
    rows: Literal["random", "fixed"] = "random",
    samples: int = 5000,
    seed: int = 0,
    progress: bool = True,
    rate: float | None = None,
) -> Model:
    """Train the model behind a support network, keep it at its lowest loss, and drop that network.

    Each step projects one sample of each class to a plane. The support network turns each point and its
    class's Walsh row into a synthetic input, and both networks take an Adam step on cross-entropy.

    Args:
        data: A loader or an ``(inputs, labels)`` pair that holds every class.
        rows: Whether classes get Walsh rows at random, or rows 1, 2, 3, ... in order.
        samples: The size of the balanced pool from which each step draws.
        rate: Another name for ``lr``, Adam's learning rate. If given, it is the one used.

    Kilic and others, "Enhancing Deep Neural Network Classification Performance through Novel Weight
    Initialization: t-SNE Supported Walsh Matrix Approach".
    """
    if projection not in get_args(Projection) or rows not in ("random", "fixed"):
        raise InputError(
            f"projection is one of {', '.join(get_args(Projection))} and rows is random or fixed, "
            f"not {projection!r} and {rows!r}."
        )
    lr = lr if rate is None else rate
    if steps < 1 or lr <= 0 or perplexity < 1:
        raise InputError("steps and perplexity must be at least 1, and lr must be positive.")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError("This model has no trainable weights to initialise.")
    with transaction(model, seed):
        sample = draw(data, samples, model, every_class=True)
        if not (example := sample.inputs(slice(1))).is_floating_point():
            raise InputError("Sup-Walsh makes real-valued inputs, so it cannot serve a model that takes ids.")
        classes = int(sample.labels.max()) + 1
        order = max(16, 2 ** classes.bit_length())
        codes = walsh(order)[1 : classes + 1] if rows == "fixed" else codebook(classes, order, "walsh", seed)
        support = SupportNetwork(classes if projection == "one-hot" else 2, codes, example.shape[1:])
        support.to(example.device, example.dtype)
        points = project(sample, steps, projection, perplexity)
        with in_mode(model, training=True), progress_bar("Sup-Walsh", steps, show=progress) as advance:
            _train(model, trained, support, points, lr, advance)
    return model


def _train(
    model: nn.Module,
    trained: list[nn.Parameter],
    support: SupportNetwork,
    points: Iterable[Tensor],
    lr: float,
    advance: Callable[[], None],
) -> None:
    frozen_norms = [
        part for part in model.modules() if isinstance(part, BatchNorm) and not is_trainable(part)
    ]
    for norm in frozen_norms:
        norm.eval()
    parameters = [*trained, *support.parameters()]
    # Adam steps these aliases, which share the weights' memory, so that the caller's .grad is left alone.
    aliases = [parameter.detach() for parameter in parameters]
    optimizer = torch.optim.Adam(aliases, lr=lr, fused=True)
    state = [*aliases[: len(trained)], *model.buffers()]
    best, lowest = [tensor.clone() for tensor in state], math.inf
    labels = torch.arange(len(support.rows), device=support.rows.device)
    for step_points in points:
        with torch.enable_grad():
            scores = scores_of(model(support(step_points.to(support.rows))))[0]
            loss = cross_entropy(scores, labels)
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        if not math.isfinite(value := loss.item()):
            raise InputError("Sup-Walsh's loss became infinite or NaN. Use a lower lr.")
        if value < lowest:
            lowest = value
            torch._foreach_copy_(best, state)
        for alias, gradient in zip(aliases, gradients, strict=True):
            # Fused Adam reads a gradient as if it were laid out like its weight.
            same = gradient is None or gradient.stride() == alias.stride()
            alias.grad = gradient if same else torch.empty_like(alias).copy_(gradient)
        optimizer.step()
        advance()
    torch._foreach_copy_(state, best)
