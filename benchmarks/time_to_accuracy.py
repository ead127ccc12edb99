"""The time to a test accuracy, beside what a user would otherwise run.

python benchmarks/time_to_accuracy.py plain --data fashion-mnist --epochs 1 2
python benchmarks/time_to_accuracy.py resnet --data cifar10 --epochs 4 24
python benchmarks/time_to_accuracy.py airbench --data cifar10 --script airbench94_muon.py
"""

import argparse
import functools
import json
import runpy
import statistics
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path

import torch
from protocol import SEEDS, tensors
from timing import hardware, header, process, row, seconds
from torch.utils.data import DataLoader, TensorDataset

import orthokit as ok
from orthokit._core.distributed import World, choose_device
from orthokit.data import Augmentation, epoch_draws, open_source
from orthokit.models import NETWORKS, Shape
from orthokit.training import make_plan, run_experiment

DEVICE = choose_device("auto")
# airbench's protocol: all 50,000 images, mirrored, and six views of each test image.
RECORD = {"validation": 0, "flip": True, "tta": True, "epochs": 10}


def timed(name, train):
    """Print the mean accuracy and time of ``train(seed)``."""
    accuracies, times = [], []
    for seed in SEEDS:
        times.append(seconds(lambda seed=seed: accuracies.append(100 * train(seed))))
    row(
        name,
        f"{statistics.mean(accuracies):.2f}",
        " ".join(f"{a:.2f}" for a in accuracies),
        statistics.mean(times),
    )
    return statistics.mean(times)


def ours(source, **options):
    """Return a function from a seed to a test accuracy. On a GPU it has been run once, so it is warm."""
    plan = make_plan(source, ok.Options(progress=False, **options), World(DEVICE)).on_device()
    plan = plan.with_data(test=plan.data.test.to(DEVICE))
    if DEVICE.type == "cuda":
        run_experiment(plan.with_options(epochs=1))
    return lambda seed: run_experiment(plan.with_options(seed=seed)).metrics["test_accuracy"]


@torch.no_grad()
def accuracy(model, inputs, labels):
    return (
        (torch.cat([model.eval()(batch).argmax(1) for batch in inputs.split(500)]) == labels)
        .float()
        .mean()
        .item()
    )


def plain_script(source, epochs, seed):
    """The OCL paper's network, Adam, one-cycle and a DataLoader, in float32."""
    torch.manual_seed(seed)
    train, test = (
        (x.permute(0, 3, 1, 2).flatten(1).view(len(x), -1, *x.shape[1:3]) / 127.5 - 1, y)
        for x, y in (tensors(source, s) for s in ("train", "test"))
    )
    model = NETWORKS["ocl"](Shape(*train[0].shape[1:3], len(source.classes)))
    loader, optimizer = (
        DataLoader(TensorDataset(*train), 128, shuffle=True),
        torch.optim.Adam(model.parameters()),
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * len(loader))
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()
    return accuracy(model, *test)


def resnet_script(source, epochs, seed):
    """ResNet-18 with Nesterov SGD, one-cycle and label smoothing, in bfloat16, with its data on the GPU."""
    torch.manual_seed(seed)
    (images, labels), test = (
        [part.to(DEVICE) for part in tensors(source, split)] for split in ("train", "test")
    )
    model = NETWORKS["cifar-resnet18"](Shape(3, 32, len(source.classes))).to(
        DEVICE, memory_format=torch.channels_last
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.4, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    steps = epochs * len(epoch_draws(len(images), 500, 0, 0, DEVICE))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.4, steps, pct_start=0.2, anneal_strategy="linear", cycle_momentum=False
    )
    for epoch in range(epochs):
        for draws in epoch_draws(len(images), 500, seed, epoch, DEVICE):
            inputs = Augmentation(2, True, 0).apply(images[draws[:, 0]], draws, None).movedim(3, 1) / 64 - 2
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(
                    model(inputs), labels[draws[:, 0]], label_smoothing=0.1
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return accuracy(model, test[0].movedim(3, 1) / 64 - 2, test[1])


def against_script(source, script, our_epochs, their_epochs):
    if on_gpu := DEVICE.type == "cuda":
        script(source, 1, 0)
    options = {"flip": True} if on_gpu else {}
    own = timed(f"orthokit, {our_epochs} epochs", ours(source, epochs=our_epochs, validation=0, **options))
    other = timed(
        f"{script.__name__}, {their_epochs} epochs", functools.partial(script, source, their_epochs)
    )
    row("Ratio", "", "", other / own)


def against_airbench(source, data, script):
    """Its clock leaves out loading and the evaluations on the way. Ours runs from building the model."""
    flags = ["--validation", 0, "--flip", "--tta", "--epochs", RECORD["epochs"], "--no-progress"]
    with tempfile.TemporaryDirectory() as out:
        took, _, _ = process("-m", "orthokit", "train", data, *flags, "--out", out)
        row(
            "orthokit, cold, whole process",
            f"{100 * json.loads(Path(out, 'metrics.json').read_text())['test_accuracy']:.2f}",
            "",
            took,
        )
    timed("orthokit, warm", ours(source, **RECORD))
    start, compiled = time.perf_counter(), ours(source, compile=True, **RECORD)
    row("orthokit, compiling", "", "", time.perf_counter() - start)
    own = timed("orthokit, warm, compiled", compiled)
    if script is None:
        return
    with tempfile.TemporaryDirectory() as work, chdir(work) as _, open("log", "w+") as log:  # noqa: PTH123
        Path("cifar10").mkdir()
        for split in ("train", "test"):
            images, labels = tensors(source, split)
            torch.save({"images": images, "labels": labels, "classes": source.classes}, f"cifar10/{split}.pt")
        with redirect_stdout(log):
            start, theirs = time.perf_counter(), runpy.run_path(str(script))
            model = theirs["CifarNet"]().cuda().to(memory_format=torch.channels_last)
            model.compile(mode="max-autotune")
            theirs["main"](0, model)
            first = time.perf_counter() - start
            accuracies = [100 * theirs["main"](seed, model) for seed in SEEDS]
        log.seek(0)
        other = statistics.mean([float(line.split("|")[-2]) for line in log if "eval" in line][1:])
    row("airbench, first result", "", "", first)
    row(
        "airbench, warm, compiled",
        f"{statistics.mean(accuracies):.2f}",
        " ".join(f"{a:.2f}" for a in accuracies),
        other,
    )
    row("Ratio, warm", "", "", other / own)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=["plain", "resnet", "airbench"])
    parser.add_argument("--data", required=True)
    parser.add_argument("--epochs", type=int, nargs=2, metavar=("OURS", "THEIRS"), default=(1, 1))
    parser.add_argument(
        "--script", type=lambda path: Path(path).resolve(), help="from KellerJordan/cifar10-airbench"
    )
    arguments = parser.parse_args()
    source = open_source(arguments.data)
    print(hardware(DEVICE))
    header("Run", "Test accuracy", "By seed", "Seconds")
    if arguments.peer == "airbench":
        against_airbench(source, arguments.data, arguments.script)
    else:
        against_script(
            source, plain_script if arguments.peer == "plain" else resnet_script, *arguments.epochs
        )


if __name__ == "__main__":
    main()
