"""The arms of the OCNN experiments that do not classify, and so have loops of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from orthokit._core.isolation import seeded
from orthokit.papers._findings import Arms
from orthokit.papers._ocnn import CONTROL, CONVOLUTION, PLAIN
from orthokit.papers._study import Result, Study, best_on_validation
from orthokit.penalties import OrthogonalityPenalty

Fit = Callable[[float, float], Result]
"""Trains with a penalty's strength and a weight decay. Its result has a ``validation`` score to maximise."""


def tuned_arms(study: Study, key: Any, fit: Fit, strengths: tuple[float, ...], quick_seeds: int = 3) -> Arms:
    """Run plain, penalised and decayed arms. The last two each get two settings to choose from."""
    study.depart(
        "The paper's strength is for another network, so ours is chosen on validation, as the decay is."
    )

    def run(setting: tuple[float, float], seed: int = 0) -> Result:
        def compute() -> Result:
            with seeded(seed, study.team.device), torch.enable_grad():
                return fit(*setting)

        return study.once([key, setting, seed], compute)

    arms = {
        PLAIN: (0.0, 0.0),
        CONVOLUTION: best_on_validation([(strength, 0.0) for strength in strengths], run),
        CONTROL: best_on_validation([(0.0, 0.1), (0.0, 1.0)], run),
    }
    return {arm: [run(setting, seed) for seed in study.seeds(quick_seeds)] for arm, setting in arms.items()}


def adam(
    model: nn.Module, rate: float, strength: float, decay: float, momentum: float = 0.9
) -> torch.optim.Optimizer:
    """Return AdamW, with the penalty attached if it has a strength."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, (momentum, 0.999), weight_decay=decay, fused=True)
    if strength:
        OrthogonalityPenalty(model, strength).attach(optimizer)
    return optimizer
