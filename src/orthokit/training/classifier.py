"""A trained model, loaded from its run."""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orthokit.data import Images, fingerprints, image_files, open_source, to_pixels
from orthokit.errors import InputError
from orthokit.training._metrics import accuracy_figures, batch_size_for, probabilities
from orthokit.training._model_file import read_model
from orthokit.training._plan import choose_device
from orthokit.training._run_folder import model_path, seen_images

Inputs = str | PathLike[str] | Sequence[str | PathLike[str]] | NDArray[Any] | Tensor


class Prediction(NamedTuple):
    """The most likely class of one image. An image from an array has no path."""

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

    def __init__(self, run: str | PathLike[str], device: str = "auto") -> None:
        self.path, where = model_path(run), choose_device(device)
        self.model, blueprint, self.options = read_model(self.path)
        self.model.to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.classes, self._pixels = blueprint.classes, blueprint.pixels
        self.normaliser = blueprint.normaliser().to(where)

    def predict(self, images: Inputs) -> list[Prediction]:
        """Classify image files, every image below some folders, or a batch of images in an array."""
        return list(self.predictions(images))

    def predictions(self, images: Inputs) -> Iterator[Prediction]:
        """As :meth:`predict`, yielding results as they come."""
        return (
            Prediction(chunk[row] if isinstance(chunk, list) else None, self.classes[index], confidence)
            for chunk in self._chunks(images)
            for row, (confidence, index) in enumerate(self._likeliest(chunk))
        )

    def probabilities(self, images: Inputs) -> Tensor:
        """Return ``(images, classes)`` probabilities, in the order of :meth:`predict`."""
        return torch.cat([self._probabilities(chunk) for chunk in self._chunks(images)])

    def evaluate(self, data: str | Path) -> dict[str, Any]:
        """Measure accuracy on labelled data, matching classes by name.

        The data's test split is used. If it has none, the images that the run learnt from are left out.
        The result's ``scored`` says which images were used.
        """
        source = open_source(data)
        split = "test" if "test" in source.parts else None
        parts = [source.parts[split]] if split else list(source.parts.values())
        names = [source.classes[label] for part in parts for label in part.labels]
        index = {name: number for number, name in enumerate(self.classes)}
        if unknown := sorted(set(names) - index.keys()):
            raise InputError(
                f"{data} has classes that the model lacks: {unknown[:10]}. "
                f"The model's begin {self.classes[:10]}."
            )
        labels = torch.tensor([index[name] for name in names])
        pixels = torch.cat([to_pixels(part.images, self._pixels) for part in parts])
        scored = "the test split" if split else "all images, of which any may have been trained on"
        if not split and (seen := seen_images(self.path)) is not None:
            new = ~torch.isin(fingerprints(pixels), seen)
            scored = "the images not trained on" if new.any() else "training images only"
            pixels, labels = (pixels[new], labels[new]) if new.any() else (pixels, labels)
        figures = accuracy_figures(probabilities(self.model, self.normaliser, pixels), labels)
        return figures | {"images": len(labels), "scored": scored}

    def _probabilities(self, images: Images) -> Tensor:
        return probabilities(self.model, self.normaliser, to_pixels(images, self._pixels))

    def _likeliest(self, images: Images) -> Iterator[tuple[float, int]]:
        confidences, indices = self._probabilities(images).max(1)
        return zip(confidences.tolist(), indices.tolist(), strict=True)

    def _chunks(self, images: Inputs) -> list[Images]:
        if isinstance(images, Tensor):
            images = images.numpy(force=True)
        if isinstance(images, np.ndarray):
            colour = self._pixels.channels == 3
            if images.ndim == 3 and (images.shape[2] <= 4 or (colour and len(images) == 3)):
                raise InputError(
                    f"An array of shape {images.shape} could be one image or several. Give it four axes: "
                    "images[None] for one image, images[..., None] for several grey ones."
                )
            return [images]
        files = [
            file
            for path in ([images] if isinstance(images, str | PathLike) else images)
            for file in _files(path)
        ]
        if not files:
            raise InputError("Give at least one image file or folder.")
        size = 8 * batch_size_for(self.normaliser)
        return [files[start : start + size] for start in range(0, len(files), size)]


def _files(name: str | PathLike[str]) -> list[Path]:
    if not isinstance(name, str | PathLike):
        raise InputError(f"Expected paths or one array of images, not a list of {type(name).__name__}.")
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not (files := image_files(path) if path.is_dir() else [path]):
        raise InputError(f"{path} holds no images.")
    return files


def load(run: str | PathLike[str], device: str = "auto") -> Classifier:
    """Load a run folder, or its ``model.safetensors`` alone. This needs no network."""
    return Classifier(run, device)


def predict(run: str | PathLike[str], images: Inputs) -> list[Prediction]:
    """Return ``load(run).predict(images)``."""
    return load(run).predict(images)


def evaluate(run: str | PathLike[str], data: str | Path) -> dict[str, Any]:
    """Return ``load(run).evaluate(data)``."""
    return load(run).evaluate(data)
