"""Training on and predicting a folder of JPEGs, beside ImageFolder with a DataLoader on the same model."""

import argparse
import functools
import os
import tempfile
import threading
import time
from pathlib import Path

import torch
from photos import write_photos
from timing import hardware, header, memory, row, seconds
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import orthokit as ok
from orthokit.models import build

# Each model's options, its training files, and its files to predict.
CASES = {
    "swift": ({"model": "swift", "size": 64}, 1500, 10_000),
    "resnet18": ({"model": "resnet18", "pretrained": False, "size": 224, "optimizer": "adam"}, 250, 2500),
}


def loader(folder, side, **settings):
    steps = [transforms.Resize((side, side)), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
    return DataLoader(datasets.ImageFolder(folder, transforms.Compose(steps)), 32, num_workers=2, **settings)


def plain_training(model, folder, side):
    optimizer, batches = (
        torch.optim.Adam(model.parameters()),
        loader(folder, side, shuffle=True, persistent_workers=True),
    )
    for _ in range(5):
        for images, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


@torch.no_grad()
def plain_prediction(model, folder, side):
    return [model.eval()(images).softmax(1).max(1) for images, _ in loader(folder, side)]


def compare(name, work):
    options, trained, predicted = CASES[name]
    folders = [write_photos(work / f"photos-{count}", count) for count in (trained, predicted)]
    with tempfile.TemporaryDirectory() as out:
        os.environ["TORCH_HOME"] = out  # An empty cache.
        # The few images beside the training folder are its test split, so that both train on the same ones.
        (data := Path(out, "data")).mkdir()
        (data / "train").symlink_to(folders[0].resolve())
        write_photos(data / "test", 2)
        settings = {
            "epochs": 5,
            "batch_size": 32,
            "validation": 0,
            "device": "cpu",
            "report": False,
            "progress": False,
        }
        ours = seconds(lambda: ok.train(data, out=out, **options, **settings))
        model = build(ok.load(out).spec.architecture)
        theirs = seconds(lambda: plain_training(model, folders[0], options["size"]))
        row(name, f"5 epochs of {trained:,}", theirs, ours, theirs / ours)
        theirs = seconds(lambda: plain_prediction(model, folders[1], options["size"]))
        for precision in ("float32", "bfloat16"):
            ours = seconds(functools.partial(ok.load(out, "cpu", precision).predict, folders[1]))
            row(name, f"predict {predicted:,}, {precision}", theirs, ours, theirs / ours)


def larger_than_memory(work):
    """Anonymous memory is what cannot be handed back to the disk. This reads it from Linux's /proc."""
    folder, peak = write_photos(work / "photos-40000", 40_000, (224, 224)), [0]

    def watch():
        while True:
            peak[0] = max(peak[0], memory("RssAnon"))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory(dir=work) as out:
        os.environ["TORCH_HOME"] = out
        options = {"model": "test_convnext", "pretrained": False, "size": 224, "epochs": 1, "batch_size": 64}
        took = seconds(lambda: ok.train(folder, out=out, device="cpu", **options))
        header("Decoded, GB", "Peak anonymous memory, GB", "Seconds, with decoding")
        row(
            sum(file.stat().st_size for file in Path(out).glob("orthokit/*.pixels")) / 1e9,
            peak[0] / 1e3,
            took,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/inputs"), help="where the files are made")
    parser.add_argument("--models", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--memory", action="store_true", help="instead, train on 6 GB of decoded images")
    arguments = parser.parse_args()
    print(hardware())
    if arguments.memory:
        larger_than_memory(arguments.work)
        return
    torch.optim.Adam([torch.zeros(1)]), ok.train, __import__("timm")  # Neither side pays for imports.
    header("Model", "Job", "ImageFolder, s", "orthokit, s", "Ratio")
    for name in arguments.models:
        compare(name, arguments.work)


if __name__ == "__main__":
    main()
