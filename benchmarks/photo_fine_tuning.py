"""Where fine-tuning starts to pay: the frozen default against ``--epochs 3``, as the photos grow in number.

Up to 80 photos a class are held out, none of them a test photo of the other benchmarks. To be affordable on a
CPU, both arms use 98 px. photos.py describes ``SETS``.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from photos import link, split
from timing import header, row

import orthokit as ok


def arm(data, **options):
    """Return which held-out photos a run gets right, and its CPU seconds."""
    began = time.process_time()
    run = ok.train(data, out=data.with_name("run"), overwrite=True, report=False, progress=False, **options)
    seconds, predictions = time.process_time() - began, ok.predict(run, data / "test")
    return 100.0 * np.array([one.label == one.path.parent.name for one in predictions]), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("name")
    parser.add_argument("shots", type=int, nargs="+", help="The most training photos of a class.")
    parser.add_argument("--size", type=int, default=98)
    parser.add_argument("--lr", type=float, nargs="+", default=[None])
    args = parser.parse_args()
    photos = split(args.sets, args.name, most=None)[0]
    held = {label: min(80, len(own) // 5) for label, own in photos.items()}
    header("Set", "Photos", "lr", "Frozen, %", "s", "Fine-tuned, %", "s", "Gain, with its 95% interval")
    for shots in args.shots:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "data")
            link(
                data / "train", train := {label: own[held[label] :][:shots] for label, own in photos.items()}
            )
            link(data / "test", {label: own[: held[label]] for label, own in photos.items()})
            frozen, quick = arm(data, size=args.size, epochs=0)
            for lr in args.lr:
                tuned, slow = arm(data, size=args.size, epochs=3, **{"lr": lr} if lr else {})
                gain = tuned - frozen
                interval = f"{gain.mean():+.1f} ± {1.96 * gain.std(ddof=1) / len(gain) ** 0.5:.1f}"
                count = sum(map(len, train.values()))
                row(args.name, count, lr or "default", frozen.mean(), quick, tuned.mean(), slow, interval)
