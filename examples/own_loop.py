"""All three methods in an ordinary PyTorch loop."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import orthokit as ok

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=64, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
)

ok.attach_code_head(model, num_classes=10, example=images[:2])
ok.init.from_data_(model, loader)
criterion, penalty = ok.CodeLoss(model), ok.OrthogonalityPenalty(model)

optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for _ in range(5):
    for x, y in loader:
        loss = criterion(model(x), y) + penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

accuracy = (model(images[1400:]).argmax(1) == labels[1400:]).float().mean()
print(f"Accuracy {accuracy:.1%}\n{penalty.report()}")
