"""The commands. Each reaches torch only when it runs, so that help is instant."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, ArgumentCollection, Parameter
from cyclopts.config import Dict

import orthokit as ok
from orthokit._core.files import new_file
from orthokit._core.torchrun import launched_ranks
from orthokit.config.options import Options, read_config

Flags = Annotated[Options | None, Parameter(name="*")]
Switch = Annotated[bool, Parameter(negative=())]


def _apply_config(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Give a config file's values to the options that the command line has left unset."""
    for argument in arguments:
        if argument.name == "--config" and argument.tokens:
            values = {
                name.replace("_", "-"): value for name, value in read_config(argument.tokens[0].value).items()
            }
            Dict(values, use_commands_as_keys=False)(app, commands, arguments)


app = App(
    name="orthokit",
    help="Train image classifiers with orthogonal codes, layers and starts.",
    config=_apply_config,
    suppress_keyboard_interrupt=False,
)


@app.command(sort_key=1)
def train(data: str, /, *, config: Path | None = None, options: Flags = None) -> None:
    """Train a classifier, test it, and save it in a run folder.

    Args:
        data: digits, mnist, fashion-mnist, cifar10, cifar100, svhn, omniglot, class folders, a table of
            paths and labels, or an .npz file.
        config: A TOML file of options. Flags win over it.
    """
    run = ok.train(data, **vars(options or Options()))
    metrics = run.metrics
    _print_once(
        f"Test accuracy {metrics['test_accuracy']:.2%} on {metrics['images']['test']:,} images, "
        f"after {metrics['seconds']:.1f} s of training. Saved in {run.path}"
    )


@app.command(sort_key=2)
def predict(
    run: Path,
    /,
    *paths: Path,
    top: int = 1,
    skip_unreadable: Switch = False,
    device: str = "auto",
    precision: Literal["float32", "bfloat16"] = "float32",
) -> None:
    """Classify images, and print path,label,confidence as CSV.

    Args:
        run: A run folder, or its model.safetensors.
        paths: Image files, and folders to search for them.
        top: Print this many rows for each image, the likeliest class first.
        skip_unreadable: Only warn of files that cannot be read.
        device: cpu, cuda or cuda:N.
        precision: bfloat16 is quicker where the hardware has it, with confidences good to two digits.
    """
    predictions = ok.load(run, device, precision).predictions(paths, top, skip_unreadable=skip_unreadable)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(ok.Prediction._fields)
    for path, label, confidence in predictions:
        writer.writerow([_as_text(str(path)), _as_text(label), f"{confidence:.6f}"])


@app.command(sort_key=3)
def evaluate(run: Path, data: str, /, *, skip_unreadable: Switch = False, device: str = "auto") -> None:
    """Measure a run's accuracy on labelled images, and print it as JSON.

    Args:
        run: A run folder, or its model.safetensors.
        data: As for train. Its test split is used, or else the images that the run did not learn from.
        skip_unreadable: Only warn of files that cannot be read.
        device: cpu, cuda or cuda:N.
    """
    print(json.dumps(ok.load(run, device).evaluate(data, skip_unreadable=skip_unreadable), indent=2))


@app.command(sort_key=4)
def export(run: Path, out: Path, /, *, overwrite: Switch = False) -> None:
    """Write a run's model as one file, with its normalisation and class names.

    Args:
        run: A run folder, or its model.safetensors.
        out: A name that ends in .onnx, or in .pt2 for torch.export.
        overwrite: Replace that file if it exists.
    """
    path = ok.export(run, out, overwrite=overwrite)
    print(f"Wrote {path}. Its metadata's input says how to prepare images, and classes names its outputs.")


@app.command(sort_key=5)
def compare(
    data: str,
    /,
    *,
    seeds: int = 5,
    minutes: float | None = None,
    config: Path | None = None,
    options: Flags = None,
) -> None:
    """Find out whether each method helps on your data, against an equally tuned baseline.

    Args:
        data: As for train.
        seeds: Runs of each arm after its search.
        minutes: The budget. By default it follows the data, from 2.5 to 30.
        config: A TOML file of options for every arm.
    """
    print(ok.compare(data, seeds=seeds, minutes=minutes, **vars(options or Options())))


@app.command(sort_key=6)
def inspect(
    model: str,
    against: str | None = None,
    /,
    *,
    data: str | None = None,
    size: int | None = None,
    pretrained: bool = True,
    out: Path | None = None,
    overwrite: Switch = False,
) -> None:
    """Print each layer's norm, condition, stable rank, orthogonality error and filter similarity.

    Args:
        model: A run, a timm or torchvision name, or file.py:function, which is run to build a model.
        against: A second model, to show beside the first.
        data: A run's training data, for class separation, margins, redundancy and likely wrong labels.
        size: The side of the input. By default, the model's own.
        pretrained: Give a named model its published weights.
        out: A new .html file for the whole report, with spectra.
        overwrite: Replace that file if it exists.
    """
    page = out and new_file(out, overwrite=overwrite)
    found = ok.inspect(model, size, data=data, against=against, pretrained=pretrained)
    print(found)
    if page:
        found.save(page, overwrite=overwrite)


@app.command(sort_key=7)
def reproduce(
    experiment: str | None = None,
    /,
    *,
    scale: Literal["smoke", "quick", "paper"] = "quick",
    data: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None,
    out: Path | None = None,
    seeds: int | None = None,
    epochs: int | None = None,
    only: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None,
    device: str = "auto",
) -> None:
    """Repeat an experiment of the three papers, with a fair control. With no name, list them.

    Args:
        experiment: A name from the list.
        scale: smoke takes seconds and no network, quick takes minutes, and paper is the published protocol.
        data: NAME=PATH, to read a set from a folder or an .npz file instead of downloading it.
        out: The folder for the tables and figures. Repeating a command continues it.
        seeds: Runs of each arm, instead of the scale's.
        epochs: Epochs of each run, instead of the scale's.
        only: Keep to these of the experiment's sets, shares or models.
        device: cpu, cuda or cuda:N.
    """
    from orthokit.papers.catalogue import listing

    if experiment is None:
        print(listing())
        return
    if malformed := [entry for entry in data or () if "=" not in entry]:
        raise ok.InputError(f"--data takes NAME=PATH, as in cifar10=my/cifar10.npz, not {malformed[0]}.")
    places = dict(entry.split("=", 1) for entry in data or ())
    _print_once(
        ok.reproduce(
            experiment,
            scale,
            data=places,
            out=out,
            seeds=seeds,
            epochs=epochs,
            only=only or (),
            device=device,
        )
    )


@app.command(sort_key=8)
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


def _print_once(result: Any) -> None:
    """Under torchrun every process has the result, and the first prints it."""
    if launched_ranks()[0] == 0:
        print(result)
