"""A trained model as one ONNX or ``torch.export`` file, which runs without orthokit."""

import importlib.util
import io
import json
import logging
import warnings
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from orthokit._core.errors import InputError
from orthokit._core.files import new_file, replace_files
from orthokit.config.run_config import ModelSpec
from orthokit.heads import to_linear
from orthokit.inference._scorer import Scorer


class _Deployed(nn.Module):
    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        plain = to_linear(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.scorer, self.white = Scorer(plain, spec), 1 if spec.pixels.white is None else 255

    def forward(self, images: Tensor) -> Tensor:
        return self.scorer(images.permute(0, 2, 3, 1) * self.white).softmax(1)


def export_model(model: nn.Module, spec: ModelSpec, out: str | PathLike[str], *, overwrite: bool) -> Path:
    """Write the format that the file's suffix names."""
    suffix = Path(out).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise InputError(f"{out} must end in .onnx, or in .pt2 for torch.export.")
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX needs an extra: pip install 'orthokit[onnx]'.")
    path, pixels = new_file(out, overwrite=overwrite), spec.pixels
    example = torch.rand(2, pixels.channels, pixels.height, pixels.width, generator=torch.Generator())
    program = torch.export.export(
        _Deployed(model, spec).eval(), (example,), dynamic_shapes=[{0: Dim.DYNAMIC}]
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names folders of this machine, and the file will travel.
    description = {
        "shape": ["batch", *example.shape[1:]],
        "type": "float32",
        "channels": "RGB" if pixels.channels == 3 else "grey",
        "scale": "as the training arrays" if pixels.white is None else "0 to 1",
        "resize": "stretch, bilinear with antialiasing",
    }
    metadata = {"classes": json.dumps(spec.classes), "input": json.dumps(description)}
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
                output_names=["probabilities"],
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
