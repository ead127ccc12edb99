"""SimBA, a black-box attack, as a measure of how hard a classifier is to fool."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of, observing
from orthokit.operators import check_weights, scores_of


@dataclass(frozen=True)
class Attack:
    """The result for each input. One that was already misclassified is ``fooled`` after no queries."""

    inputs: Tensor
    fooled: Tensor
    queries: Tensor
    seconds: Tensor
    """The time spent on each input, up to when it was fooled or the queries ran out."""


def simba(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    *,
    step: float = 0.2,
    queries: int = 10_000,
    bounds: tuple[float, float] = (0, 1),
    seed: int = 0,
) -> Attack:
    """Change one entry at a time by ``±step``, keeping each change that lowers the true class's probability.

    Entries come in a random order, each at most once, and stay within ``bounds``. Give a model that
    includes its normalisation. All inputs are attacked in one batch, with at most ``queries`` each.

    Guo, Gardner, You, Wilson and Weinberger, "Simple Black-box Adversarial Attacks", ICML 2019.
    """
    if not (inputs.is_floating_point() and bounds[0] <= inputs.min() and inputs.max() <= bounds[1]):
        raise InputError(f"The inputs must be floats within bounds={bounds}. Scale them, or set the bounds.")
    check_weights(model)
    device = device_of(model)
    current, labels = inputs.detach().flatten(1).to(device, copy=True), labels.to(device)

    def query(flat: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-odds of the label, which do not round to a constant as a probability near 1 does."""
        scores = scores_of(model(flat.view(-1, *inputs.shape[1:])))[0].float()
        others = scores.scatter(1, labels[rows, None], -torch.inf)
        own = scores.gather(1, labels[rows, None])[:, 0]
        return own - others.logsumexp(1), others.amax(1) > own

    used, seconds = torch.zeros_like(labels), torch.zeros(len(labels), device=device)
    with observing(model):
        odds, fooled = query(current, torch.arange(len(labels), device=device))
        for entry in torch.randperm(current.shape[1], generator=torch.Generator().manual_seed(seed)).tolist():
            rows = (~fooled & (used < queries)).nonzero()[:, 0]
            if not len(rows):
                break
            for change in (-step, step):
                if not len(rows := rows[used[rows] < queries]):
                    break
                start, trial = time.perf_counter(), current[rows]
                trial[:, entry] = (trial[:, entry] + change).clamp(*bounds)
                new_odds, wrong = query(trial, rows)
                lower = (new_odds < odds[rows]) | wrong
                kept = rows[lower]
                current[kept], odds[kept], fooled[kept] = trial[lower], new_odds[lower], wrong[lower]
                used[rows] += 1
                seconds[rows] += (time.perf_counter() - start) / len(rows)
                rows = rows[~lower]
    return Attack(current.view(inputs.shape).cpu(), fooled.cpu(), used.cpu(), seconds.cpu())
