"""Sup-Walsh on the paper's MLP: its time beside a scikit-learn fit each step, and its effect.

The paper's recipe is plain SGD at 3e-5, batch 32, on images of 64×64 left at 0 to 255.
"""

import argparse
from unittest import mock

import numpy as np
import torch
from protocol import SEEDS, mean, paired
from sklearn.manifold import TSNE
from timing import hardware, header, row, seconds
from torch import nn

import orthokit as ok
from orthokit.data import PixelFormat, open_source, to_pixels
from orthokit.init import _sup_walsh
from orthokit.papers._sup_walsh_models import papers_model

STEPS = 600


def papers_mlp(seed):
    torch.manual_seed(seed)
    return papers_model("mlp", 10)


def one_fit_a_step(sample, steps, _, perplexity):
    rows = [(sample.labels == label).nonzero()[:, 0] for label in range(10)]
    for _ in range(steps):
        images = sample.inputs(torch.stack([own[np.random.randint(len(own))] for own in rows]))
        yield torch.from_numpy(TSNE(perplexity=perplexity).fit_transform(images.flatten(1).numpy()))


def speed(train):
    def initialise():
        ok.init.sup_walsh_(papers_mlp(0), train, steps=STEPS, progress=False)

    ours = seconds(initialise)
    with mock.patch.object(_sup_walsh, "project", one_fit_a_step):
        theirs = seconds(initialise)
    header("Steps", "A scikit-learn fit each step, s", "sup_walsh_, s", "Ratio")
    row(STEPS, theirs, ours, theirs / ours)


def descend(model, optimizer, train, batches):
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train[0][rows].float()), train[1][rows]).backward()
        optimizer.step()


def real_steps(model, train, _):
    """The control: as many Adam steps, on as many real images."""
    descend(
        model,
        torch.optim.Adam(model.parameters(), 3e-5, fused=True),
        train,
        torch.randint(len(train[1]), (STEPS, 10)),
    )


def effect(train, test):
    starts = {
        "default": lambda *_: None,
        "Sup-Walsh": lambda model, data, seed: ok.init.sup_walsh_(
            model, data, steps=STEPS, seed=seed, progress=False
        ),
        "the same steps on real images": real_steps,
        "from_data_": lambda model, data, seed: ok.init.from_data_(model, data, seed=seed),
    }
    header("Start", "Test accuracy after one epoch", "Against the default")
    baseline = None
    for name, start in starts.items():
        runs = []
        for seed in SEEDS:
            start(model := papers_mlp(seed), train, seed)
            descend(
                model,
                torch.optim.SGD(model.parameters(), 3e-5),
                train,
                torch.randperm(len(train[1])).split(32),
            )
            with torch.no_grad():
                right = model.eval()(test[0].float()).argmax(1) == test[1]
            runs.append({"accuracy": 100 * right.float().mean().item()})
        row(name, f"{mean(runs):.1f}", paired(runs, baseline) if baseline else "")
        baseline = baseline or runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--only", choices=["speed", "effect"])
    arguments = parser.parse_args()
    parts = open_source(arguments.data).parts
    train, test = (
        (to_pixels(parts[name].images, PixelFormat(64, 64, 1)), torch.as_tensor(parts[name].labels).long())
        for name in ("train", "test")
    )
    print(hardware())
    if arguments.only != "effect":
        speed(train)
    if arguments.only != "speed":
        effect(train, test)


if __name__ == "__main__":
    main()
