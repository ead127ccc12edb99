"""All three methods in a timm training script, with its mixup, optimiser, scaler and moving average."""

import timm
import torch
from sklearn.datasets import load_digits
from timm.data import Mixup
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3, NativeScaler
from torch.utils.data import DataLoader, TensorDataset

import orthokit as ok

torch.manual_seed(0)
digits = load_digits()
images = torch.nn.functional.interpolate(torch.tensor(digits.images[:, None] / 16).float(), 32)
labels = torch.tensor(digits.target)
loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=50, shuffle=True)
model = timm.create_model("test_resnet", in_chans=1, num_classes=10)

# These come before the optimiser, the moving average and DDP, which all keep hold of the weights.
ok.attach_code_head(model, num_classes=10)
ok.init.from_data_(model, loader)
criterion, penalty = ok.CodeLoss(model), ok.OrthogonalityPenalty(model)  # For SoftTargetCrossEntropy.

optimizer = create_optimizer_v2(model, "adamw", lr=3e-3, weight_decay=0.05)
mixup, scaler, average = Mixup(0.2, num_classes=10), NativeScaler("cpu"), ModelEmaV3(model, decay=0.9)
for _ in range(4):
    for x, y in loader:
        x, y = mixup(x, y)
        loss = criterion(model(x), y) + penalty()
        optimizer.zero_grad()
        scaler(loss, optimizer, clip_grad=1.0, parameters=model.parameters())
        average.update(model)

accuracy = (average.module(images[1400:]).argmax(1) == labels[1400:]).float().mean()
print(f"Accuracy {accuracy:.1%}")
