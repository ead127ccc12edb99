"""What from_data_ costs beside an epoch, and what a fitted head scores with no gradient step."""

import argparse
from pathlib import Path

import torch
from protocol import SEEDS
from timing import hardware, header, row, seconds
from torch import nn

import orthokit as ok
from orthokit._core.distributed import World
from orthokit._core.hardware import has_fast_bfloat16
from orthokit.data import open_source
from orthokit.models._networks import NETWORKS, Shape
from orthokit.training import make_plan


def tensors(data):
    """Return the normalised training and test splits."""
    plan = make_plan(open_source(data), ok.Options(), World(torch.device("cpu")))
    return [
        (plan.config.spec.normaliser()(split.pixels()), split.labels)
        for split in (plan.data.train, plan.data.test)
    ]


def cost(data, name):
    """Time an epoch of 50,000 images from 20 of its steps."""
    images, labels = data
    model = NETWORKS[name](Shape(*images.shape[1:3], 10)).to(memory_format=torch.channels_last)
    start = seconds(lambda: ok.init.from_data_(model, data))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, has_fast_bfloat16(images.device)):
            loss = nn.functional.cross_entropy(model(images[:125]), labels[:125])
        loss.backward()
        optimizer.step()

    seconds(step, 2)
    epoch = seconds(step, 20) * 50_000 / 125
    row(name, start, epoch, f"{start / epoch:.1%}")


def untrained_accuracy(train, test, seed):
    """The OCL network's six convolutions, flattened before the last pool."""
    torch.manual_seed(seed)
    body = NETWORKS["ocl"](Shape(*train[0].shape[1:3], 10))[:-6].eval()
    model = nn.Sequential(body, nn.Flatten(), nn.Linear(body(train[0][:1]).numel(), 10))
    ok.init.from_data_(model, train, head=False, seed=seed)
    ok.init.fit_head_(model, train, samples=5000, seed=seed).eval()
    with torch.no_grad():
        predicted = torch.cat([model(batch).argmax(1) for batch in test[0].split(250)])
    return 100 * (predicted == test[1]).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost", help="the data to time on, such as cifar10")
    parser.add_argument("--untrained", nargs="*", default=[], help="the data to score on, such as mnist")
    arguments = parser.parse_args()
    print(hardware())
    if arguments.cost:
        header("Network", "from_data_, s", "Epoch, s", "Share")
        train, _ = tensors(arguments.cost)
        for name in ("ocl", "cifar-resnet18"):
            cost(train, name)
    for data in arguments.untrained:
        splits = tensors(data)
        scores = [untrained_accuracy(*splits, seed) for seed in SEEDS]
        header("Data", "Test accuracy", "Seeds")
        row(
            Path(data).stem, f"{sum(scores) / len(scores):.2f}", ", ".join(f"{score:.2f}" for score in scores)
        )


if __name__ == "__main__":
    main()
