"""Does the penalty help your own model? A fair test, here on a 1-D network and made-up signals."""

import torch
from torch import nn

import orthokit as ok

torch.manual_seed(0)
labels = torch.arange(2600) % 4
phases = (3 + labels[:, None, None]) * torch.linspace(0, 6.28, 64) + 6.28 * torch.rand(2600, 2, 1)
signals = phases.sin() + torch.randn(phases.shape)
train, val, test = zip(signals.split([600, 1000, 1000]), labels.split([600, 1000, 1000]), strict=True)


def fit(seed, strength, decay):
    torch.manual_seed(seed)
    body = [nn.Conv1d(2, 16, 9, 2), nn.ReLU(), nn.Conv1d(16, 16, 9, 2), nn.ReLU()]
    model = nn.Sequential(*body, nn.Flatten(), nn.Linear(160, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=decay)
    penalty = ok.OrthogonalityPenalty(model, strength)
    for rows in torch.randint(600, (150, 50)):
        loss = nn.functional.cross_entropy(model(train[0][rows]), train[1][rows]) + penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def points(model, split):
    return 100.0 * (model(split[0]).argmax(1) == split[1])


def tuned(settings):
    """Choose on validation, then score each test signal with five other seeds."""
    best = max(settings, key=lambda setting: points(fit(0, *setting), val).mean())
    return torch.stack([points(fit(seed, *best), test) for seed in range(1, 6)])


# Both arms get as many settings to try: tuned weight decay often does all that the penalty would.
baseline, penalised = tuned([(0, 0.01), (0, 0.3), (0, 3)]), tuned([(1e-3, 0.3), (1e-2, 0.3), (0.1, 0.3)])
difference = ok.paired_difference(penalised, baseline)
print(f"Baseline {baseline.mean():.1f}%. With the penalty {difference} points: {difference.verdict}.")
