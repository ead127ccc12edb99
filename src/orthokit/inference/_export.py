"""A trained model as one ONNX or ``torch.export`` file, which runs without orthokit."""

import copy
import importlib.util
import io
import json
import logging
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from orthokit._core.errors import InputError
from orthokit._core.files import new_file, replace_files
from orthokit._core.hardware import is_out_of_memory
from orthokit.config.run_config import ModelSpec
from orthokit.data import input_description
from orthokit.features import UnknownDetector
from orthokit.heads import to_linear
from orthokit.inference._scorer import Scorer
from orthokit.models import CUSTOM

_MOST_ONNX_BYTES = 2**31 - 2**24


class _Deployed(nn.Module):
    def __init__(self, model: nn.Module, spec: ModelSpec, detector: UnknownDetector | None) -> None:
        super().__init__()
        plain = to_linear(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.scorer = Scorer(plain, spec, copy.deepcopy(detector), radii=True)
        self.white = 1 if spec.pixels.white is None else 255

    def forward(self, images: Tensor) -> Any:
        scores = self.scorer.score(images.permute(0, 2, 3, 1) * self.white)
        others = [output for output in (scores.unknown, scores.radius) if output is not None]
        return (scores.probabilities(), *others) if others else scores.probabilities()


def export_model(
    model: nn.Module,
    spec: ModelSpec,
    detector: UnknownDetector | None,
    out: str | PathLike[str],
    *,
    overwrite: bool,
) -> Path:
    """Write the format that the file's suffix names."""
    suffix = Path(out).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise InputError(f"{out} must end in .onnx, or in .pt2 for torch.export.")
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX needs an extra: pip install 'orthokit[onnx]'.")
    if suffix == ".onnx" and sum(tensor.nbytes for tensor in model.state_dict().values()) > _MOST_ONNX_BYTES:
        raise InputError("An ONNX file holds at most 2 GB, and this model is larger. Export it as .pt2.")
    path, pixels = new_file(out, overwrite=overwrite), spec.pixels
    example = torch.rand(2, pixels.channels, pixels.height, pixels.width, generator=torch.Generator())
    deployed = _Deployed(model, spec, detector).eval()
    try:
        program = torch.export.export(deployed, (example,), dynamic_shapes=[{0: Dim.DYNAMIC}])
    except (RuntimeError, ValueError) as error:
        if spec.architecture.name != CUSTOM or is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"torch.export cannot trace your network: {reason}") from error
    for node in (
        node for part in program.graph_module.modules() if hasattr(part, "graph") for node in part.graph.nodes
    ):
        node.meta.pop("stack_trace", None)  # It names folders of this machine, and the file will travel.
    present = {"probabilities": True, "unknown": detector is not None, "radius": spec.certify is not None}
    fields = {"classes": spec.classes, "input": input_description(pixels)}
    fields["outputs"] = [name for name in present if present[name]]
    metadata = {name: json.dumps(value) for name, value in fields.items()}
    replace_files({path: (_onnx if suffix == ".onnx" else _pt2)(program, metadata)})
    return path


def _pt2(program: ExportedProgram, metadata: dict[str, str]) -> bytes:
    torch.export.save(program, buffer := io.BytesIO(), extra_files=metadata)
    return buffer.getvalue()


def _onnx(program: ExportedProgram, metadata: dict[str, str]) -> bytes:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            converted = torch.onnx.export(
                program,
                input_names=["images"],
                output_names=json.loads(metadata["outputs"]),
                dynamic_shapes=[{0: "batch"}],
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    converted.model.metadata_props.update(metadata)
    return converted.model_proto.SerializeToString()
