"""The percentage of images that ``predict`` flags as unknown, beside that for a low largest probability.

The largest probability's threshold is placed with hindsight, so that it flags 5% of the known test photos.
For unseen classes, a second model learns the first half of the classes and is shown the others.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from photos import class_files, link
from timing import header, row

import orthokit as ok

OTHERS, FRAMES = 30, 20  # Photos of each other set, and frames of each kind.


def failed_frames():
    """Return black, white, grey and coloured frames, and noise of several strengths, grains and colours."""
    random = np.random.default_rng(0)
    colours = [0, 255, 64, 128, 192, *random.integers(256, size=(FRAMES - 5, 3))]
    noise = []
    for number in range(FRAMES):
        shape = (side := (64, 154, 224, 400, 800)[number % 5], side, (1, 3)[number % 2])
        uniform, sigma = number < FRAMES // 2, random.uniform(5, 60)
        values = random.integers(256, size=shape) if uniform else random.normal(128, sigma, shape)
        noise.append(values.clip(0, 255).astype(np.uint8).repeat(3 // shape[2], 2))
    return [np.full((224, 224, 3), colour, np.uint8) for colour in colours], noise


def answers(classifier, images):
    """Return which images are flagged, and their largest probability before a flag lowered it."""
    predictions = classifier.predict(images)
    unknown, confidence = np.array([(one.unknown, one.confidence) for one in predictions]).T
    return unknown, np.where(unknown, (confidence - 0.95 / len(classifier.classes)) / 0.05, confidence)


def cell(known, strangers):
    low = strangers[1] < np.quantile(known[1], 0.05)
    return f"{100 * strangers[0].mean():.0f} ({100 * low.mean():.0f})"


def measure(split, scratch, **options):
    """Return the cells of one row."""
    train, test = class_files(split / "train"), class_files(split / "test")
    options |= {"report": False, "progress": False}
    classifier = ok.load(ok.train(split, out=scratch / "all", **options))
    known, others = answers(classifier, split / "test"), {}
    for other in sorted(split.parent.glob("*-10")):
        if (name := other.name.removesuffix("-10")) != split.name.partition("-")[0]:
            files = sorted(other.glob("test/*/*"))
            others[name] = answers(classifier, [files[n * len(files) // OTHERS] for n in range(OTHERS)])
    worst = min(others, key=lambda name: others[name][0].mean())
    cells = [f"{100 * known[0].mean():.1f}", cell(known, np.concatenate(list(others.values()), 1))]
    cells.append("" if others[worst][0].all() else f"{worst} {100 * others[worst][0].mean():.0f}")
    cells += [cell(known, answers(classifier, frames)) for frames in failed_frames()]

    learnt = list(train)[: (len(train) + 1) // 2]
    for part, files in ("train", train), ("test", test):
        link(scratch / "data" / part, {label: files[label] for label in learnt})
    classifier = ok.load(ok.train(scratch / "data", out=scratch / "half", **options))
    unseen = [file for label in test if label not in learnt for file in test[label]]
    return [*cells, cell(answers(classifier, scratch / "data/test"), answers(classifier, unseen))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", type=Path, nargs="+", help="Folders that photos.py wrote.")
    parser.add_argument("--no-pretrained", action="store_true")
    args = parser.parse_args()
    header("Flagged, %", "Known", "Other sets", "The worst of them", "Blank", "Noise", "Unseen classes")
    for split in args.splits:
        with tempfile.TemporaryDirectory() as scratch:
            row(
                split.name,
                *measure(split, Path(scratch), **{"pretrained": False} if args.no_pretrained else {}),
            )
