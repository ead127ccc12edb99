"""The penalty under Lightning: attach it where the optimiser is made."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import orthokit as ok


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2))

    def training_step(self, batch):
        signals, labels = batch
        return nn.functional.cross_entropy(self.model(signals), labels)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        ok.OrthogonalityPenalty(self.model, strength=0.1, layers=nn.Conv1d).attach(optimizer)
        return optimizer


torch.manual_seed(0)
signals = torch.randn(512, 4, 8)
loader = DataLoader(TensorDataset(signals, (signals.mean((1, 2)) > 0).long()), batch_size=16)
classifier = Classifier()
before = ok.orthogonality_error(classifier.model[0]).item()
trainer = lightning.Trainer(
    max_epochs=5, devices=1, accumulate_grad_batches=2, logger=False, enable_checkpointing=False
)
trainer.fit(classifier, loader)
after = ok.orthogonality_error(classifier.model[0]).item()
print(f"The error fell from {before:.2f} to {after:.2f}.")
