"""Each epoch's figures in TensorBoard. See them with ``tensorboard --logdir runs``."""

from torch.utils.tensorboard import SummaryWriter

import orthokit as ok

with SummaryWriter("runs/tensorboard") as writer:

    def log(row):
        for name in ("loss", "validation_loss", "validation_accuracy", "lr"):
            writer.add_scalar(name, row[name], row["epoch"])

    run = ok.train("digits", epochs=3, width=0.125, callbacks=[log], report=False)
