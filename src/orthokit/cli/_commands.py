"""The commands. Each reaches torch only when it runs, so that help is instant."""

import csv
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from cyclopts import App, ArgumentCollection, Parameter

import orthokit as ok
from orthokit._core.files import new_file, spreadsheet_text
from orthokit._core.torchrun import launched_ranks
from orthokit.cli._threads import ThreadBudget
from orthokit.config.options import Options, Reading


class _Given(Options):
    """Parses as the options do, and gives a dict of those that were typed: ``--resume`` must know which."""

    def __new__(cls, **given: Any) -> Any:
        return given


Flags = Annotated[_Given | None, Parameter(name="*")]
ReadingFlags = Annotated[Reading | None, Parameter(name="*")]
Switch = Annotated[bool, Parameter(negative=())]


def _refuse_fractions(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """The parser would round them."""
    for argument in arguments:
        for token in argument.tokens if int in (argument.hint, *get_args(argument.hint)) else ():
            with suppress(ValueError):
                if float(token.value).is_integer():
                    continue
            raise ok.InputError(f"{argument.name} must be a whole number, not {token.value}.")


app = App(
    name="orthokit",
    help="Train image classifiers with orthogonal codes, layers and starts.",
    config=_refuse_fractions,
    suppress_keyboard_interrupt=False,
)


@app.command(sort_key=1)
def train(data: str, /, *, config: Path | None = None, options: Flags = None) -> None:
    """Train a classifier, test it, and save it in a run folder.

    Args:
        data: digits, mnist, fashion-mnist, cifar10, cifar100, svhn, omniglot, a folder or an archive of
            images, a table of paths and labels, or an .npz file.
        config: A TOML file of options. Flags win over it.
    """
    _print_run(ok.train(data, callbacks=_thread_callbacks(), **_keywords(config, options)))


@app.command(sort_key=2)
def predict(
    run: Path,
    /,
    *paths: Path,
    top: int = 1,
    skip_unreadable: Switch = False,
    model: str | None = None,
    device: str = "auto",
    precision: Literal["float32", "bfloat16"] = "float32",
) -> None:
    """Classify images, and print path,label,confidence,unknown as CSV. A certified run adds radius.

    Args:
        run: A run folder, or its model.safetensors.
        paths: Image files, and folders to search for them.
        top: Print this many rows for each image, the likeliest class first.
        skip_unreadable: Only warn of files that cannot be read.
        model: file.py:function, if the run is of your own network.
        device: cpu, cuda or cuda:N.
        precision: bfloat16 is quicker where the hardware has it, with confidences good to two digits.
    """
    classifier = ok.load(run, device, precision, model=model)
    predictions = classifier.predictions(paths, top, skip_unreadable=skip_unreadable)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        [*ok.Prediction._fields, "unknown", *([] if classifier.spec.certify is None else ["radius"])]
    )
    for one in predictions:
        row = [spreadsheet_text(str(one.path)), spreadsheet_text(one.label), f"{one.confidence:.6f}"]
        row.append("" if one.unknown is None else json.dumps(one.unknown))
        # Rounded down, so that the printed radius is proved too.
        writer.writerow(row if one.radius is None else [*row, f"{one.radius * 1e6 // 1 / 1e6:.6f}"])


@app.command(sort_key=3)
def evaluate(
    run: Path,
    data: str,
    /,
    *,
    skip_unreadable: Switch = False,
    model: str | None = None,
    device: str = "auto",
    reading: ReadingFlags = None,
) -> None:
    """Measure a run's accuracy on labelled images, and print it as JSON.

    Args:
        run: A run folder, or its model.safetensors.
        data: As for train. Its test split is used, or else all of it, less what the run learnt from.
        skip_unreadable: Only warn of files that cannot be read.
        model: file.py:function, if the run is of your own network.
        device: cpu, cuda or cuda:N.
    """
    classifier = ok.load(run, device, model=model)
    print(
        json.dumps(
            classifier.evaluate(data, skip_unreadable=skip_unreadable, **vars(reading or Reading())), indent=2
        )
    )


@app.command(sort_key=3.5)
def update(run: Path, data: str, /, *, config: Path | None = None, options: Flags = None) -> None:
    """Make a new run that also knows these images, classes and corrected labels.

    Args:
        run: A run folder, which is never changed.
        data: As for train. A frozen body needs only the new images, and others some of every class.
        config: A TOML file of options. Those that would change the network are refused.
    """
    _print_run(ok.update(run, data, callbacks=_thread_callbacks(), **_keywords(config, options)))


@app.command(sort_key=4)
def export(run: Path, out: Path, /, *, overwrite: Switch = False, model: str | None = None) -> None:
    """Write a run's model as one file, with its normalisation and class names.

    Args:
        run: A run folder, or its model.safetensors.
        out: A name that ends in .onnx, or in .pt2 for torch.export.
        overwrite: Replace that file if it exists.
        model: file.py:function, if the run is of your own network.
    """
    path = ok.export(run, out, overwrite=overwrite, model=model)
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

    It takes the options of train, but each arm sets `--head`, `--penalty`, `--init` and their settings.

    Args:
        data: As for train.
        seeds: Runs of each arm after its search.
        minutes: The budget. By default it follows the data, from 2.5 to 30.
        config: A TOML file of options for every arm.
    """
    print(ok.compare(data, seeds=seeds, minutes=minutes, **_keywords(config, options)))


@app.command(sort_key=6)
def inspect(
    model: str,
    against: str | None = None,
    /,
    *,
    data: str | None = None,
    size: int | None = None,
    pretrained: bool = True,
    bound: bool = True,
    out: Path | None = None,
    overwrite: Switch = False,
    network: Annotated[str | None, Parameter(name="--model")] = None,
    reading: ReadingFlags = None,
) -> None:
    """Print each layer's norm, condition, stable rank, orthogonality error and filter similarity.

    Args:
        model: A run, a timm or torchvision name, or file.py:function, which is run to build a model.
        against: A second model, to show beside the first.
        data: A run's training data, for class separation, margins, redundancy and likely wrong labels.
        size: The side of the input. By default, the model's own.
        pretrained: Give a named model its published weights.
        bound: Compute the whole model's Lipschitz bound, which can take as long as all the rest.
        out: A new .html file for the whole report, with spectra.
        overwrite: Replace that file if it exists.
        network: file.py:function, if the run is of your own network.
    """
    page = out and new_file(out, overwrite=overwrite)
    from orthokit.data import open_source

    source = data and open_source(data, **vars(reading or Reading()))
    target = model if network is None else ok.load(model, model=network)
    found = ok.inspect(target, size, data=source, against=against, pretrained=pretrained, bound=bound)
    print(found)
    if page:
        found.save(page, overwrite=overwrite)


@app.command(sort_key=7)
def reproduce(
    experiment: str | None = None,
    /,
    *,
    scale: Literal["smoke", "quick", "medium", "paper"] = "quick",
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
        scale: smoke takes seconds and no network, quick minutes, and medium about an hour.
            paper is the published protocol.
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


def _thread_callbacks() -> list[ThreadBudget]:
    """Fit the threads to the free cores: now, judged while torch is imported, and after each epoch."""
    budget = ThreadBudget()
    budget()
    return [budget]


def _keywords(config: Path | None, options: Any) -> dict[str, Any]:
    return (options or {}) | ({"config": config} if config else {})


def _print_run(run: "ok.Run") -> None:
    metrics = run.metrics
    kind = "Cross-validated" if metrics.get("cross_validated") else "Test"
    score = f"{kind} accuracy {metrics['test_accuracy']:.2%} on {metrics['images']['test']:,} images"
    if seen := metrics.get("test_images_in_training"):
        unseen = metrics.get("unseen_test_accuracy")
        score += f" ({seen:,} of them seen" + (")" if unseen is None else f"; {unseen:.2%} without those)")
    if "certified_accuracy" in metrics:
        score += f", and {metrics['certified_accuracy']:.2%} certified at radius {metrics['radius']:.4g}"
    _print_once(f"{score}, after {metrics['seconds']:.1f} s of training. Saved in {run.path}")


def _print_once(result: Any) -> None:
    """Under torchrun every process has the result, and the first prints it."""
    if launched_ranks()[0] == 0:
        print(result)
