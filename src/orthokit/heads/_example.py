"""An input that a model accepts, for when the caller gives none."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from orthokit.operators import CONVOLUTIONS

_USUAL_SIZES = {1: (1024, 128, 16000), 2: (224, 32, 28, 64, 96, 128, 256, 299), 3: (16, 32)}


def likely_examples(model: nn.Module) -> Iterator[Any]:
    """Yield random inputs in the shapes that the model's settings or first layer suggest, best first."""
    kinds = (nn.Embedding, nn.Linear, *CONVOLUTIONS)
    layers = [module for module in model.modules() if isinstance(module, kinds)]
    if not layers:
        return
    like = layers[0].weight
    if getattr(model, "main_input_name", None) == "input_ids":  # A Hugging Face text model.
        yield torch.randint(3, 20, (1, 8), device=like.device)
    if stem := next((layer for layer in layers if isinstance(layer, CONVOLUTIONS)), None):
        axes = len(stem.kernel_size)
        sizes = itertools.chain(_declared_sizes(model), _USUAL_SIZES[axes])
        for size in sizes:
            yield _noise(like, stem.in_channels, *([size] * axes if isinstance(size, int) else size))
    if isinstance(layers[0], nn.Linear):
        yield _noise(like, layers[0].in_features)
    elif isinstance(layers[0], nn.Embedding):
        yield torch.randint(layers[0].num_embeddings, (2, 8), device=like.device)


def _declared_sizes(model: nn.Module) -> Iterator[Any]:
    """Yield the image sizes that timm, torchvision and Hugging Face models state."""
    declared = (
        getattr(getattr(model, "patch_embed", None), "img_size", None),
        getattr(model, "image_size", None),
        getattr(getattr(model, "config", None), "image_size", None),
        getattr(model, "pretrained_cfg", {}).get("input_size", ())[1:],
    )
    return filter(None, declared)


def _noise(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(2, *shape, dtype=like.dtype, device=like.device)
