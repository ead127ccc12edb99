"""A trained model, loaded from its run."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orthokit._core.distributed import choose_device
from orthokit._core.errors import InputError
from orthokit.data import (
    Chunk,
    Data,
    Source,
    fingerprints,
    image_files,
    open_source,
    pixel_chunks,
    read_ahead,
    unreadable_error,
)
from orthokit.inference._evaluation import Evaluation
from orthokit.inference._model_file import read_model
from orthokit.inference._run_files import model_path, seen_images
from orthokit.inference._scorer import Scorer

Inputs = str | PathLike[str] | Sequence[str | PathLike[str]] | NDArray[Any] | Tensor


class Prediction(NamedTuple):
    """A likely class of one image. An image from an array has no path."""

    path: Path | None
    label: str
    confidence: float


class Classifier:
    """A trained model with its class names and preprocessing.

    Attributes:
        model: The network, in evaluation mode. ``normaliser`` makes its input from pixels.
        classes: The class names, in the order of the model's scores.
        options: The settings that trained it, as keywords of :func:`train`.
        path: Its model file.
    """

    def __init__(self, run: str | PathLike[str], device: str = "auto", precision: str = "float32") -> None:
        if precision not in ("float32", "bfloat16"):
            raise InputError(f"--precision must be float32 or bfloat16, not {precision!r}.")
        self._use_bfloat16 = precision == "bfloat16"
        self.path, where = model_path(run), choose_device(device)
        self.model, self.spec, self.options = read_model(self.path)
        self.model.to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.classes, self.normaliser = self.spec.classes, self.spec.normaliser().to(where)

    def predict(self, images: Inputs, top: int = 1, *, skip_unreadable: bool = False) -> list[Prediction]:
        """Classify image files, every image below some folders, or a batch of images in an array.

        Each image gets its ``top`` likeliest classes, one after another.
        """
        return list(self.predictions(images, top, skip_unreadable=skip_unreadable))

    def predictions(
        self, images: Inputs, top: int = 1, *, skip_unreadable: bool = False
    ) -> Iterator[Prediction]:
        """As :meth:`predict`, yielding results as they come. Unreadable files raise after all the others."""
        if top < 1:
            raise InputError(f"--top must be at least 1, not {top}.")
        chunks = self._chunks([self._listed(images)], skip_unreadable)
        return (prediction for _, chunk in chunks for prediction in self._likeliest(chunk, top))

    def probabilities(self, images: Inputs) -> Tensor:
        """Return ``(images, classes)`` probabilities, in the order of :meth:`predict`."""
        pixels = (chunk.pixels for _, chunk in self._chunks([self._listed(images)], False))
        return torch.cat([scores.softmax(1).cpu() for scores in self._scores(pixels)])

    def evaluate(self, data: Data, *, skip_unreadable: bool = False) -> dict[str, Any]:
        """Measure accuracy on labelled data, matching classes by name.

        The data's test split is used. If it has none, the images that the run learnt from are left out.
        The result's ``scored`` says which images were used.
        """
        source = open_source(data)
        split = "test" if "test" in source.parts else None
        parts = [source.parts[split]] if split else list(source.parts.values())
        labels = [self.label_indices(source, part.labels) for part in parts]
        seen = None if split else seen_images(self.path)
        found, prints = [], []
        for number, chunk in self._chunks([part.images for part in parts], skip_unreadable):
            found.append(
                Evaluation.of(torch.cat(list(self._scores([chunk.pixels]))), labels[number][chunk.rows])
            )
            prints += [] if seen is None else [fingerprints(chunk.pixels)]
        answers = Evaluation.cat(found)
        if not len(answers.labels):
            raise InputError(f"None of the images of {source.name} can be read.")
        scored = "the test split" if split else "all images, of which any may have been trained on"
        if seen is not None:
            new = ~torch.isin(torch.cat(prints), seen)
            scored = "the images not trained on" if new.any() else "training images only"
            answers = Evaluation(*(column[new] for column in answers)) if new.any() else answers
        return answers.metrics() | {"images": len(answers.labels), "scored": scored}

    def export(self, out: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Write an ``.onnx`` or ``.pt2`` file that carries the normalisation and the class names.

        It takes float32 ``(batch, channels, height, width)`` images from 0 to 1, and gives probabilities.
        """
        from orthokit.inference._export import export_model

        return export_model(self.model, self.spec, out, overwrite=overwrite)

    def label_indices(self, source: Source, labels: NDArray[Any]) -> Tensor:
        """Return the model's number for each of a source's labels."""
        index = {name: number for number, name in enumerate(self.classes)}
        if unknown := sorted({source.classes[label] for label in np.unique(labels)} - index.keys()):
            raise InputError(
                f"{source.name} has classes that the model lacks: {unknown[:10]}. "
                f"The model's begin {self.classes[:10]}."
            )
        return torch.tensor([index.get(name, -1) for name in source.classes])[labels.astype(np.int64)]

    def _scores(self, pixels: Iterable[Tensor]) -> Iterator[Tensor]:
        scorer = Scorer(self.model, self.spec)
        for chunk in pixels:
            with torch.autocast(self.normaliser.scale.device.type, torch.bfloat16, self._use_bfloat16):
                scores = list(scorer.logits([chunk]))
            yield from scores

    def _likeliest(self, chunk: Chunk, top: int) -> Iterator[Prediction]:
        paths = iter(chunk.files or itertools.repeat(None))
        for scores in self._scores([chunk.pixels]):
            confidences, indices = scores.softmax(1).topk(min(top, len(self.classes)))
            for row, labels, path in zip(confidences.tolist(), indices.tolist(), paths, strict=False):
                yield from (Prediction(path, self.classes[i], c) for i, c in zip(labels, row, strict=True))

    def _chunks(self, inputs: list[Any], skip_unreadable: bool) -> Iterator[tuple[int, Chunk]]:
        """Yield each input's number with its decoded images, and then account for the unreadable ones."""
        failures = []
        for number, images in enumerate(inputs):
            for chunk in read_ahead(pixel_chunks(images, self.spec.pixels)):
                failures += chunk.failures
                if chunk.rows:
                    yield number, chunk
        if failures and not skip_unreadable:
            raise unreadable_error(failures)
        for file, reason in failures:
            print(f"Skipped {file}: {reason}", file=sys.stderr)

    def _listed(self, images: Inputs) -> Iterator[Path] | NDArray[Any]:
        if isinstance(images, Tensor):
            images = images.numpy(force=True)
        if isinstance(images, np.ndarray):
            colour = self.spec.pixels.channels == 3
            if images.ndim == 3 and (images.shape[2] <= 4 or (colour and len(images) == 3)):
                raise InputError(
                    f"An array of shape {images.shape} could be one image or several. Give it four axes: "
                    "images[None] for one image, images[..., None] for several grey ones."
                )
            return images
        listings = [_files(path) for path in ([images] if isinstance(images, str | PathLike) else images)]
        if not listings:
            raise InputError("Give at least one image file or folder.")
        return itertools.chain.from_iterable(listings)


def _files(name: str | PathLike[str]) -> Iterable[Path]:
    if not isinstance(name, str | PathLike):
        raise InputError(f"Expected paths or one array of images, not a list of {type(name).__name__}.")
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = image_files(path)
    if (first := next(files, None)) is None:
        raise InputError(f"{path} holds no images.")
    return itertools.chain([first], files)


def load(run: str | PathLike[str], device: str = "auto", precision: str = "float32") -> Classifier:
    """Load a run folder, or its ``model.safetensors`` alone. This needs no network.

    Where the hardware has it, ``bfloat16`` predicts about twice as fast, with confidences good to two digits.
    """
    return Classifier(run, device, precision)


def predict(run: str | PathLike[str], images: Inputs, top: int = 1) -> list[Prediction]:
    """Return ``load(run).predict(images, top)``."""
    return load(run).predict(images, top)


def evaluate(run: str | PathLike[str], data: Data) -> dict[str, Any]:
    """Return ``load(run).evaluate(data)``."""
    return load(run).evaluate(data)


def export(run: str | PathLike[str], out: str | PathLike[str], *, overwrite: bool = False) -> Path:
    """Return ``load(run).export(out)``."""
    return load(run, "cpu").export(out, overwrite=overwrite)
