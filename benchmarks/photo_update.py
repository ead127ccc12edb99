"""What it costs to add a class to a frozen run, and whether ten updates give one joint run's predictions."""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from time import process_time
from timeit import timeit

from photos import class_files, link
from timing import hardware, header, row

import orthokit as ok

QUIET = {"progress": False, "overwrite": True}


def add_a_class(split, scratch):
    """Time an update with the last class, and the features of its photos, in a process that has started."""
    *old, new = class_files(split / "train").items()
    run = ok.train(link(scratch / "old", dict(old)), out=scratch / "run", report=False, **QUIET)
    data = link(scratch / "new", dict([new]))
    classifier = ok.load(run, precision=ok.load(run).options["precision"])
    jobs = {
        "Its photos' features": lambda: classifier.embed(data),
        "update, no report": lambda: ok.update(run, data, out=scratch / "added", report=False, **QUIET),
        "update": lambda: ok.update(run, data, out=scratch / "added", **QUIET),
    }
    rounds = [[timeit(job, timer=process_time, number=1) for job in jobs.values()] for _ in range(4)]
    header("Adding a class, CPU seconds", *jobs)
    row(split.name, *map(median, zip(*rounds[1:], strict=True)))


def ten_updates(split, scratch):
    """Start from a part of the photos, and add the others in ten parts, each with new photos or classes."""
    files = sorted(split.glob("train/*/*"))
    first = [*files[:2], *files[-2:]]
    rest, run = files[2:-2], None
    parts = [first, *(rest[n * len(rest) // 10 : (n + 1) * len(rest) // 10] for n in range(10))]
    for number, part in enumerate(parts):
        classes = {file.parent.name: [one for one in part if one.parent == file.parent] for file in part}
        data, options = (
            link(scratch / str(number), classes),
            {"out": scratch / f"run-{number}", "report": False},
        )
        run = ok.update(run, data, **options, **QUIET) if number else ok.train(data, **options, **QUIET)
    joint = ok.train(split / "train", out=scratch / "joint", report=False, **QUIET)
    pairs = list(zip(ok.predict(run, split / "test"), ok.predict(joint, split / "test"), strict=True))
    same = sum((one.label, one.unknown) == (other.label, other.unknown) for one, other in pairs)
    gap = max(abs(one.confidence - other.confidence) for one, other in pairs)
    header("Ten updates against one run", "Same label and flag", "Largest difference in confidence")
    row(split.name, f"{same} of {len(pairs)}", gap)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "joint"])
    parser.add_argument("splits", type=Path, nargs="+", help="Folders that photos.py wrote.")
    args = parser.parse_args()
    print(hardware())
    for split in args.splits:
        with tempfile.TemporaryDirectory() as scratch:
            (add_a_class if args.what == "cost" else ten_updates)(split, Path(scratch))
