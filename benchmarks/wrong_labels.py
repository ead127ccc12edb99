"""How many of inspect's 500 top suspects are labels that were changed, when a tenth of them were."""

import argparse
import dataclasses
import tempfile

import numpy as np
from timing import hardware, header, row

import orthokit as ok
from orthokit.data import Part, open_source


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fashion-mnist")
    source, random = open_source(parser.parse_args().data), np.random.default_rng(0)
    train, classes = source.parts["train"], len(source.classes)
    changed = random.random(len(train.labels)) < 0.1
    labels = (train.labels + changed * random.integers(1, classes, len(changed))) % classes
    source = dataclasses.replace(source, parts=source.parts | {"train": Part(train.images, labels)})
    with tempfile.TemporaryDirectory() as out:
        run = ok.train(source, out=out, head="code", epochs=2, report=False)
        rows = [origin for origin, _, _ in ok.inspect(run, data=source).suspects(changed.sum())]
    print(hardware())
    header("Changed labels", "Changed among the top 500", "Among as many as were changed")
    row(changed.sum(), f"{changed[rows[:500]].mean():.1%}", f"{changed[rows].mean():.1%}")


if __name__ == "__main__":
    main()
