"""fit_head_ against scikit-learn's RidgeClassifierCV: accuracy on 50 seeded problems, and CPU time."""

import argparse
import time

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifierCV
from timing import hardware, header, row
from torch import nn

import orthokit as ok

SHAPES = [(300, 512), (100, 512), (500, 512), (600, 128), (2000, 256)]
GRIDS = {"default alphas": (0.1, 1.0, 10.0), "alphas 1e-3 to 1e5": np.logspace(-3, 5, 33)}


def problem(seed, samples, width, classes=4, tested=10_000):
    """Return features of variance 1/i around class means, with 20% label noise in the training split."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(samples + tested) % classes
    means = torch.randn(classes, width, generator=generator) * 5 / width**0.5
    features = torch.randn(len(labels), width, generator=generator).add_(means[labels])
    features /= torch.arange(1, width + 1).sqrt()
    noisy = torch.rand(samples, generator=generator) < 0.2
    given = (labels[:samples] + noisy * torch.randint(1, classes, (samples,), generator=generator)) % classes
    return (features[:samples], given), (features[samples:], labels[samples:])


def accuracy():
    header("Samples × features", "fit_head_", *(f"{name} (largest lead)" for name in GRIDS))
    for number, (samples, width) in enumerate(SHAPES):
        scores = []
        for seed in range(10 * number, 10 * number + 10):
            train, (features, labels) = problem(seed, samples, width)
            head = ok.init.fit_head_(nn.Linear(width, 4), train)
            peers = [RidgeClassifierCV(grid).fit(train[0].double(), train[1]) for grid in GRIDS.values()]
            ours = (head(features).argmax(1) == labels).double().mean().item()
            scores.append([ours, *(peer.score(features.numpy(), labels.numpy()) for peer in peers)])
        ours, *theirs = 100 * np.array(scores).T
        cells = (f"{peer.mean():.1f} ({(peer - ours).max():+.2f})" for peer in theirs)
        row(f"{samples} × {width}", f"{ours.mean():.1f}", *cells)


def speed():
    train, _ = problem(0, 50_000, 3072, classes=10, tested=0)
    start = time.process_time()
    ok.init.fit_head_(nn.Linear(3072, 10), train, samples=50_000)
    print(f"50,000 × 3,072: {time.process_time() - start:.1f} s of CPU time")


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "speed": speed}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("part", choices=parts)
    print(hardware())
    parts[arguments.parse_args().part]()
