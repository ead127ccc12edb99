"""Sup-Walsh's time on the paper's MLP, beside the authors' scikit-learn fit in each step."""

import argparse
from unittest import mock

import numpy as np
import torch
from sklearn.manifold import TSNE
from timing import hardware, header, row, seconds

import orthokit as ok
from orthokit.data import PixelFormat, open_source, to_pixels
from orthokit.init import _sup_walsh
from orthokit.papers._sup_walsh_models import papers_model


def one_fit_a_step(sample, steps, _, perplexity):
    rows = [(sample.labels == label).nonzero()[:, 0] for label in range(10)]
    for _ in range(steps):
        images = sample.inputs(torch.stack([own[np.random.randint(len(own))] for own in rows]))
        yield torch.from_numpy(TSNE(perplexity=perplexity).fit_transform(images.flatten(1).numpy()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    part = open_source(arguments.data).training
    train = to_pixels(part.images, PixelFormat(64, 64, 1)), torch.as_tensor(part.labels).long()

    def initialise(steps=arguments.steps):
        ok.init.sup_walsh_(papers_model("mlp", 10), train, steps=steps, progress=False)

    initialise(1)
    ours = seconds(initialise)
    with mock.patch.object(_sup_walsh, "project", one_fit_a_step):
        theirs = seconds(initialise)
    print(hardware())
    header("Steps", "A scikit-learn fit each step, s", "sup_walsh_, s", "Ratio")
    row(arguments.steps, theirs, ours, theirs / ours)


if __name__ == "__main__":
    main()
