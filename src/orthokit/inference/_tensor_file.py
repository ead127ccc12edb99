"""Safetensors files with JSON metadata, and a checksum over both."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from orthokit._core.errors import Damaged


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> bytes:
    """Return the contents of a file."""
    # Copies, because safetensors takes neither shared nor channels-last tensors.
    plain = {
        name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    texts = {key: json.dumps(value) for key, value in metadata.items()}
    return save(plain, texts | {"crc32": str(_checksum(plain, texts))})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a file's tensors and metadata. Files from before there were checksums have none to check."""
    try:
        with safe_open(path, "pt") as file:
            texts, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        metadata = {key: json.loads(text) for key, text in texts.items()}
    except (SafetensorError, json.JSONDecodeError) as error:
        raise Damaged(path) from error
    if texts.pop("crc32", None) is not None and metadata["crc32"] != _checksum(tensors, texts):
        raise Damaged(path)
    return tensors, metadata


def _checksum(tensors: Mapping[str, Tensor], texts: Mapping[str, str]) -> int:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([texts, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
