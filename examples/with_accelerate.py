"""The penalty under Accelerate: attach it after ``prepare``."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import orthokit as ok

torch.manual_seed(0)
signals = torch.randn(512, 4, 8)
loader = DataLoader(TensorDataset(signals, (signals.mean((1, 2)) > 0).long()), batch_size=16)
convolution = nn.Conv1d(4, 8, 3)
model = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(48, 2))
before = ok.orthogonality_error(convolution).item()

accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)
ok.OrthogonalityPenalty(model, strength=0.1, layers=nn.Conv1d).attach(optimizer)

for _ in range(5):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()

after = ok.orthogonality_error(convolution).item()
print(f"The error fell from {before:.2f} to {after:.2f}.")
