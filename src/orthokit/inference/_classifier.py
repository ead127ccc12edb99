"""A trained model, loaded from its run."""

import functools
import itertools
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from orthokit._core.distributed import choose_device
from orthokit._core.errors import InputError
from orthokit._core.files import log
from orthokit.data import Chunk, Data, Seen, Source, open_source, pixel_chunks, read_ahead, unreadable_error
from orthokit.inference._evaluation import Evaluation
from orthokit.inference._inputs import Inputs, image_runs
from orthokit.inference._model_file import read_model
from orthokit.inference._prediction import Prediction
from orthokit.inference._run_files import model_path, read_seen
from orthokit.inference._scorer import Scorer, Scores, place_, with_heads
from orthokit.models import Factory, model_factory

Network = nn.Module | Factory | str | None
_RADIUS_MULTIPLES = (0, 0.25, 0.5, 1, 1.5, 2, 3, 4)


class Classifier:
    """A trained model with its class names and preprocessing.

    Its methods take a path, a folder, a PIL image, a file's bytes, an array or a tensor, or a list of those.

    Attributes:
        model: The network, in evaluation mode. ``normaliser`` makes its input from ``(N, H, W, C)`` pixels,
            0 to 255.
        classes: The class names, in the order of the model's scores.
        options: The settings that trained it, as keywords of :func:`train`.
        path: Its model file.
    """

    def __init__(
        self,
        run: str | PathLike[str],
        device: str = "auto",
        precision: str = "float32",
        *,
        model: Network = None,
    ) -> None:
        if precision not in ("float32", "bfloat16"):
            raise InputError(f"--precision must be float32 or bfloat16, not {precision!r}.")
        self._use_bfloat16 = precision == "bfloat16"
        self.path, where = model_path(run), choose_device(device)
        file = read_model(self.path)
        if file.spec.certify is not None and self._use_bfloat16:
            raise InputError(
                "A certified run predicts in float32, as its proof assumes. Leave --precision out."
            )
        self.model = file.build(None if model is None else model_factory(model))
        self.spec, self.options, self._detector = file.spec, file.options, file.detector
        place_(self.model, self.spec, where)
        self.classes, self.normaliser = self.spec.classes, self.spec.normaliser().to(where)

    def predict(self, images: Inputs, top: int = 1, *, skip_unreadable: bool = False) -> list[Prediction]:
        """Classify images. Each gets its ``top`` likeliest classes, one after another."""
        return list(self.predictions(images, top, skip_unreadable=skip_unreadable))

    def predictions(
        self, images: Inputs, top: int = 1, *, skip_unreadable: bool = False
    ) -> Iterator[Prediction]:
        """As :meth:`predict`, yielding results as they come. Unreadable files raise after all the others."""
        if top < 1:
            raise InputError(f"--top must be at least 1, not {top}.")
        chunks = self._chunks(image_runs(images, self.spec.pixels), skip_unreadable)
        return (prediction for _, chunk in chunks for prediction in self._likeliest(chunk, top))

    def probabilities(self, images: Inputs) -> Tensor:
        """Return ``(images, classes)`` probabilities, in the order of :meth:`predict`."""
        return torch.cat([scores.probabilities().cpu() for scores in self._all_scores(self._scorer, images)])

    def embed(self, images: Inputs) -> Tensor:
        """Return ``(images, width)`` features, which are the classifier's input, in the same order."""
        self.spec = with_heads(self.spec, self.model)
        scores = self._all_scores(Scorer(self.model, self.spec, features=True), images)
        return torch.cat([one.features.cpu() for one in scores if one.features is not None])

    def evaluate(self, data: Data, *, skip_unreadable: bool = False, **reading: str | None) -> dict[str, Any]:
        """Measure accuracy on labelled data, matching classes by name.

        The data's test split is used, or all of it if it has none. Copies of the images that the run learnt
        from are left out, and the result's ``scored`` says what remains. Images of classes that the model
        lacks are counted apart. ``reading`` is ``labels``, ``images``, ``split_column``, ``exclude`` and
        ``group``.
        """
        source = open_source(data, **reading).spelt_as(self.classes)
        parts = [source.parts["test"]] if "test" in source.parts else list(source.parts.values())
        labels = [self._label_numbers(source)[part.labels.astype(np.int64)] for part in parts]
        seen = Seen(record[0], self.spec.pixels) if (record := read_seen(self.path)) else None
        found, learnt = [], []
        for number, chunk in self._chunks([part.images for part in parts], skip_unreadable):
            scores = list(self._scorer.scores([chunk.pixels], use_bfloat16=self._use_bfloat16))
            own = labels[number][chunk.rows].split([len(one.logits) for one in scores])
            found.append(Evaluation.cat(map(Evaluation.of, scores, own)))
            learnt.append(seen.matches(chunk) if seen else torch.zeros(len(chunk.rows), dtype=torch.bool))
        if not found:
            raise InputError(f"None of the images of {source.name} can be read.")
        everything, new = Evaluation.cat(found), ~torch.cat(learnt)
        known, other = everything.labels >= 0, everything.take(everything.labels < 0)
        scored = "the test split" if "test" in source.parts else "all images"
        if seen is None:
            scored += ", of which any may have been trained on"
        elif known.any() and not (known & new).any():
            scored, new = "training images only", known
        elif scored == "all images":
            scored = "the images not trained on"
        answers = everything.take(known & new)
        result = answers.metrics() | {"images": len(answers.labels), "scored": scored}
        result["trained_on_and_left_out"] = int((known & ~new).sum())
        result["flagged_unknown"] = int(answers.unknown.sum()) if self._detector else None
        if not known.any():
            log(f"{source.name} has none of the model's classes, which begin {self.classes[:10]}.")
        if len(other.labels):
            flagged = int(other.unknown.sum()) if self._detector else None
            names = self._missing_classes(source, np.concatenate([part.labels for part in parts]))
            result["other_classes"] = {
                "names": names,
                "images": len(other.labels),
                "flagged_unknown": flagged,
            }
        if (radius := self.spec.certify) is not None:
            result["radius"], result["certified_accuracy"] = radius, answers.certified_accuracy(radius)
            result["certified_accuracy_by_radius"] = {
                f"{multiple * radius:.4g}": answers.certified_accuracy(multiple * radius)
                for multiple in _RADIUS_MULTIPLES
            }
        return result

    def export(self, out: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Write an ``.onnx`` or ``.pt2`` file that carries the normalisation and the class names.

        It takes float32 ``(batch, channels, height, width)`` images from 0 to 1. It gives ``probabilities``,
        ``unknown``, and from a certified run ``radius``.
        """
        from orthokit.inference._export import export_model

        return export_model(self.model, self.spec, self._detector, out, overwrite=overwrite)

    def label_indices(self, source: Source, labels: NDArray[Any]) -> Tensor:
        """Return the model's number for each of a source's labels."""
        if missing := self._missing_classes(source, labels):
            raise InputError(
                f"{source.name} has classes that the model lacks: {missing[:10]}. "
                f"The model's begin {self.classes[:10]}."
            )
        return self._label_numbers(source)[labels.astype(np.int64)]

    def _missing_classes(self, source: Source, labels: NDArray[Any]) -> list[str]:
        return sorted({source.classes[label] for label in np.unique(labels)} - set(self.classes))

    def _label_numbers(self, source: Source) -> Tensor:
        index = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([index.get(name, -1) for name in source.classes])

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.model, self.spec, self._detector, radii=True)

    def _all_scores(self, scorer: Scorer, images: Inputs) -> Iterator[Scores]:
        chunks = self._chunks(image_runs(images, self.spec.pixels), False)
        return scorer.scores((chunk.pixels for _, chunk in chunks), use_bfloat16=self._use_bfloat16)

    def _likeliest(self, chunk: Chunk, top: int) -> Iterator[Prediction]:
        paths = iter(chunk.files or itertools.repeat(None))
        for scores in self._scorer.scores([chunk.pixels], use_bfloat16=self._use_bfloat16):
            indices = scores.logits.topk(min(top, len(self.classes))).indices
            columns = indices, scores.probabilities().gather(1, indices), scores.unknown, scores.radius
            rows = (itertools.repeat(None) if column is None else column.tolist() for column in columns)
            for labels, confidences, unknown, radius, path in zip(*rows, paths, strict=False):
                for label, confidence in zip(labels, confidences, strict=True):
                    yield Prediction(path, self.classes[label], confidence, unknown, radius)
                    radius = radius and 0.0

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
        log(*(f"Skipped {file}: {reason}" for file, reason in failures))


def load(
    run: str | PathLike[str], device: str = "auto", precision: str = "float32", *, model: Network = None
) -> Classifier:
    """Load a run folder, or its ``model.safetensors`` alone. This needs no network.

    Where the hardware has it, ``bfloat16`` predicts about twice as fast, with confidences good to two digits.
    A run of your own network needs that ``model`` again, as a model file never names code to run.
    """
    return Classifier(run, device, precision, model=model)


def predict(
    run: str | PathLike[str], images: Inputs, top: int = 1, *, model: Network = None
) -> list[Prediction]:
    """Return ``load(run, model=model).predict(images, top)``."""
    return load(run, model=model).predict(images, top)


def evaluate(
    run: str | PathLike[str], data: Data, *, model: Network = None, **reading: Any
) -> dict[str, Any]:
    """Return ``load(run, model=model).evaluate(data)``."""
    return load(run, model=model).evaluate(data, **reading)


def export(
    run: str | PathLike[str], out: str | PathLike[str], *, overwrite: bool = False, model: Network = None
) -> Path:
    """Return ``load(run, model=model).export(out)``."""
    return load(run, "cpu", model=model).export(out, overwrite=overwrite)
