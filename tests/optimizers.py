"""An optimiser whose step can be made to fail."""

import torch


class Interruptible(torch.optim.SGD):
    interrupted = False

    def step(self, closure=None):
        if self.interrupted:
            raise KeyboardInterrupt
        return super().step(closure)
