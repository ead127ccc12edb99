"""The arms of the OCNN experiments that do not classify, and so have loops of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from orthokit._core.isolation import seeded
from orthokit.experiments import Candidate, Result, Settings
from orthokit.papers._findings import Arms
from orthokit.papers._ocnn import CONTROL, CONVOLUTION, PLAIN
from orthokit.papers._study import Study
from orthokit.penalties import OrthogonalityPenalty

Fit = Callable[[float, float], Result]
"""Trains with a penalty's strength and a weight decay. Its result has a ``validation`` score to maximise."""


def tuned_arms(study: Study, key: Any, fit: Fit, strengths: tuple[float, ...], quick_seeds: int = 3) -> Arms:
    """Run plain, penalised and decayed arms. The last two each get two settings to choose from."""
    study.depart(
        "The paper's strength is for another network, so ours is chosen on validation, as the decay is."
    )

    def run(_: str, settings: Settings, seed: int) -> Result:
        setting = settings.get("strength", 0.0), settings.get("decay", 0.0)

        def compute() -> Result:
            with seeded(seed, study.world.device), torch.enable_grad():
                return fit(*setting)

        return study.cache.get([key, setting, seed], compute)

    arms: dict[str, list[Candidate]] = {
        PLAIN: [{}],
        CONVOLUTION: [{"strength": strength} for strength in strengths],
        CONTROL: [{"decay": 0.1}, {"decay": 1.0}],
    }
    return study.run_arms(arms, run, study.seeds(quick_seeds))


def adam(
    model: nn.Module, lr: float, strength: float, decay: float, momentum: float = 0.9
) -> torch.optim.Optimizer:
    """Return AdamW, with the penalty attached if it has a strength."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, (momentum, 0.999), weight_decay=decay, fused=True)
    if strength:
        OrthogonalityPenalty(model, strength).attach(optimizer)
    return optimizer
