"""``model.safetensors``: the weights, and in its metadata all else that prediction needs."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orthokit._core.errors import Damaged, InputError
from orthokit._core.isolation import device_of, seeded
from orthokit.config.run_config import ModelSpec
from orthokit.data import PixelFormat
from orthokit.features import UnknownDetector
from orthokit.inference._scorer import Scorer
from orthokit.inference._tensor_file import read_tensors, tensor_bytes
from orthokit.models import CUSTOM, Architecture, Factory, build

FORMAT_VERSION = 3
_PROBE_TOLERANCE = 0.01
_DETECTOR = "unknown/"  # No name of a weight has a slash.


class ModelFile(NamedTuple):
    """What a model file holds. ``options`` are those that trained it."""

    spec: ModelSpec
    options: Mapping[str, Any]
    weights: Mapping[str, Tensor]
    detector: UnknownDetector | None
    probe: Sequence[float] = ()
    """From :func:`probe_of`."""

    def to_bytes(self) -> bytes:
        """Return the file's contents."""
        spec = self.spec
        metadata = {
            "format_version": FORMAT_VERSION,
            "classes": spec.classes,
            "architecture": dataclasses.asdict(spec.architecture),
            "preprocessing": dataclasses.asdict(spec.pixels)
            | {"mean": spec.mean, "std": spec.std, "views": spec.views},
            "temperature": spec.temperature,
            "heads": spec.heads,
            "certify": spec.certify,
            "probe": self.probe,
            "options": dict(self.options),
        }
        detector = self.detector.state_dict(prefix=_DETECTOR) if self.detector else {}
        return tensor_bytes({**self.weights, **detector}, metadata)

    def build(self, factory: Factory | None = None) -> nn.Module:
        """Return the network with its weights, in evaluation mode. A user's own needs its ``factory``."""
        architecture = self.spec.architecture
        if architecture.name == CUSTOM and factory is None:
            raise InputError(
                "This run has your own network. Pass it again: --model file.py:function, or model=..."
            )
        if architecture.name != CUSTOM and factory is not None:
            raise InputError(
                f"This run's network is {architecture.name}, and not your own. Leave --model out."
            )
        with seeded(0, torch.device("cpu")):
            model = build(architecture, factory=factory)
        load_weights_(model, self.weights)
        check_probe(model, self.spec, self.probe)
        return model.eval()


def load_weights_(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a model stored weights, or say which of them do not fit it."""
    # The model's own dictionary carries layer versions, without which MNASNet will not load.
    state = model.state_dict()
    shapes = [{(name, tensor.shape) for name, tensor in one.items()} for one in (state, weights)]
    if differing := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise InputError(
            f"The network is not the one that was trained: they differ in {', '.join(differing[:5])}."
        )
    state.update(weights)
    model.load_state_dict(state)


def probe_of(model: nn.Module, spec: ModelSpec) -> list[float]:
    """Return some scores of a user's network on fixed noise. Another with the same weights gives others."""
    if spec.architecture.name != CUSTOM:
        return []
    pixels = 255 * torch.rand(2, *spec.pixels.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    with seeded(0, device_of(model)):
        scores = next(Scorer(model, dataclasses.replace(spec, views=1, temperature=1.0)).scores([pixels]))
    return scores.logits[:, :8].flatten().tolist()


def check_probe(model: nn.Module, spec: ModelSpec, probe: Sequence[float]) -> None:
    """Raise unless the network, with the stored weights, computes what the trained one did."""
    if probe and math.dist(probe, probe_of(model, spec)) > _PROBE_TOLERANCE * math.hypot(*probe):
        raise InputError(
            "The network is not the one that was trained: with the same weights, it gives other scores."
        )


def read_model(path: Path) -> ModelFile:
    """Read a model file of any released format."""
    tensors, metadata = read_tensors(path)
    try:
        if (version := metadata["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this orthokit reads up to {FORMAT_VERSION}. "
                "Upgrade orthokit."
            )
        preprocessing = metadata["preprocessing"]
        if version == 1:
            preprocessing["views"] = metadata["architecture"]["stages"] = metadata["temperature"] = 1
        mean, std, views = map(preprocessing.pop, ("mean", "std", "views"))
        architecture, pixels = Architecture(**metadata["architecture"]), PixelFormat(**preprocessing)
        spec = ModelSpec(
            metadata["classes"], architecture, pixels, mean, std, views, temperature=metadata["temperature"]
        )
        if version >= 3:
            spec = dataclasses.replace(spec, heads=metadata["heads"], certify=metadata["certify"])
        sound = (
            (version < 3 or "crc32" in metadata)
            and len(spec.classes) == architecture.classes
            and all(0 < value < math.inf for value in (spec.temperature, *std))
            and (version >= 3 or all(tensor.isfinite().all() for tensor in tensors.values()))
        )
        if sound:
            weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(_DETECTOR)}
            return ModelFile(
                spec, metadata["options"], weights, _detector(tensors), metadata.get("probe", ())
            )
    except (KeyError, TypeError, AttributeError) as error:
        raise Damaged(path, "Copy or train it again, or check that it is an orthokit model.") from error
    raise Damaged(path, "Copy or train it again.")


def _detector(tensors: Mapping[str, Tensor]) -> UnknownDetector | None:
    own = {name.removeprefix(_DETECTOR): t for name, t in tensors.items() if name.startswith(_DETECTOR)}
    if not own:
        return None
    classes, width = own["means"].shape
    detector = UnknownDetector(width, classes)
    detector.load_state_dict(own, assign=True)
    return detector
