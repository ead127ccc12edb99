"""The commands. Each reaches torch only when it runs, so that help is instant."""

import csv
import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

import orthokit as ok
from orthokit.training.options import Options

app = App(name="orthokit", help="Train image classifiers with orthogonal codes, layers and starts.")


@app.command
def train(data: str, /, *, options: Annotated[Options | None, Parameter(name="*")] = None) -> None:
    """Train a classifier, test it, and save it in a run folder.

    Args:
        data: digits, mnist, fashion-mnist, cifar10, cifar100, svhn, class folders, or an .npz file.
    """
    run = ok.train(data, **dataclasses.asdict(options or Options()))
    metrics = run.metrics
    print(
        f"Test accuracy {metrics['test_accuracy']:.2%} on {metrics['images']['test']:,} images, "
        f"after {metrics['seconds']:.1f} s of training. Saved in {run.path}"
    )


@app.command
def predict(run: Path, /, *paths: Path, device: str = "auto") -> None:
    """Classify images, and print path,label,confidence as CSV.

    Args:
        run: A run folder, or its model.safetensors.
        paths: Image files, and folders to search for them.
        device: cpu, cuda or cuda:N.
    """
    predictions = ok.load(run, device).predictions(paths)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(ok.Prediction._fields)
    for path, label, confidence in predictions:
        writer.writerow([_as_text(str(path)), _as_text(label), f"{confidence:.6f}"])


@app.command
def evaluate(run: Path, data: str, /, *, device: str = "auto") -> None:
    """Measure a run's accuracy on labelled images, and print it as JSON.

    Args:
        run: A run folder, or its model.safetensors.
        data: As for train. Its test split is used, or else the images that the run did not learn from.
        device: cpu, cuda or cuda:N.
    """
    print(json.dumps(ok.load(run, device).evaluate(data), indent=2))


@app.command
def codes(
    family: str = "auto",
    /,
    *,
    classes: int,
    length: int | None = None,
    seed: int = 0,
    out: Path | None = None,
) -> None:
    """Print a codebook with its quality, and perhaps save it.

    Args:
        family: auto, hadamard, walsh, kasami, kasami-large, m-sequence, gold, simplex, orthogonal or frame.
        classes: How many codes.
        length: The length of each code.
        seed: Decides which code goes to which class.
        out: A new .npy or .csv file for the whole codebook.
    """
    book = ok.codebook(classes, length, family, seed)
    if out is not None:
        ok.codes.save(book, out)
    chosen = ok.codes.choose_family(*book.shape) if family == "auto" else family
    print(f"{classes:,} {chosen} codes of length {book.shape[1]:,}\n{ok.codes.preview(book)}")
    print(ok.codes.quality(book, sample=2000))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    plain_number = cell[1:].isdigit() and cell[0] in "+-"
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) and not plain_number else cell
