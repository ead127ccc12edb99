"""Starts that are computed from a sample of the data, with no gradient step."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.batches import Data
from orthokit._core.errors import InputError
from orthokit._core.isolation import hooked, run_until
from orthokit.heads import CodeHead, find_classifiers
from orthokit.init._fit_head import fit_classifiers, fitted_layer
from orthokit.init._orthogonal import make_orthogonal
from orthokit.init._sample import Sample, draw
from orthokit.init._scaling import standardise
from orthokit.init._transaction import Model, settable_layers, transaction
from orthokit.init._whitening import whiten
from orthokit.operators import CONVOLUTIONS, Layer

# Input entries in the one batch that sets the body: 256 CIFAR images, or 16 large photos.
_BATCH_ENTRIES = 256 * 3 * 32 * 32
# An exact fit leans on faint features with large weights, which the first training steps then wreck.
_MIN_ALPHA, _CONFIDENCE = 0.01, 0.5


def from_data_(model: Model, data: Data, *, head: bool = True, samples: int = 2000, seed: int = 0) -> Model:
    """Initialise a fresh model from its data. For a pretrained one, use :func:`fit_head_`.

    1. The first layer whitens its input patches.
    2. Later spatial convolutions pass their input on, in as many channels as fit.
    3. The first layer, and each that no normalisation follows, gets zero mean and unit variance.
    4. With ``head``, the classifier is fitted to ``samples`` samples, gently enough for a high learning
       rate to follow. For the best accuracy with no training, call :func:`fit_head_` afterwards.

    ``data`` is a loader or an ``(inputs, labels)`` pair. Frozen layers stay as they are.
    With ``head=False`` the labels are not needed, and the model need not be a classifier.

    >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    >>> inputs, labels = 50 * torch.randn(100, 8), torch.arange(100) % 2
    >>> round(from_data_(model, (inputs, labels))[0](inputs).std().item(), 2)
    1.0
    """
    with transaction(model, seed):
        sample = draw(data, samples if head else 256, model, every_class=head)
        inputs = _one_batch(sample)
        calls = _weighted_calls(model, inputs[:2])
        classifiers = _classifiers(model, inputs[:2])
        # Class scores should start small, so the classifiers are no part of steps 1 to 3.
        settable = set(settable_layers(model)) - set(classifiers)
        body: list[Any] = [call for call in dict.fromkeys(calls) if call in settable]
        for layer in body:
            if layer == calls[0] and _can_whiten(layer):
                whiten(layer, run_until(layer, model, inputs)[0])
            elif isinstance(layer, CONVOLUTIONS) and max(layer.kernel_size) > 1 and layer.weight.any():
                _pass_through(layer)
        normalised = {layer for layer, after in itertools.pairwise(calls[1:]) if _is_normalisation(after)}
        standardise(model, inputs, [layer for layer in body if layer not in normalised], centre=True)
        if head and (fittable := list(filter(fitted_layer, classifiers))):
            fit_classifiers(model, fittable, sample, min_alpha=_MIN_ALPHA, confidence=_CONFIDENCE)
    return model


def lsuv_(model: Model, data: Data, *, seed: int = 0) -> Model:
    """Make each layer's kernel an orthogonal matrix, then scale it to unit output variance on the data.

    Mishkin and Matas, "All you need is a good init", ICLR 2016.
    """
    with transaction(model, seed):
        inputs = _one_batch(draw(data, 256, model))
        # A code head's sharpness assumes the scale of its own projection.
        projections = {head.projection for head in model.modules() if isinstance(head, CodeHead)}
        layers = [layer for layer in settable_layers(model) if layer not in projections]
        for layer in layers:
            make_orthogonal(layer, flattened=True)
        standardise(model, inputs, layers, centre=False)
    return model


def _one_batch(sample: Sample) -> Tensor:
    return sample.inputs(slice(min(256, max(16, _BATCH_ENTRIES // sample.source[0].numel()))))


def _weighted_calls(model: nn.Module, inputs: Tensor) -> list[nn.Module]:
    """Return the layers and normalisations in the order in which they run."""
    calls: list[nn.Module] = []
    watched = [part for part in model.modules() if hasattr(part, "weight") or _is_normalisation(part)]
    with hooked(watched, lambda module, *_: calls.append(module)):
        model(inputs)
    # A normalisation of the input does not make the layer after it any less the first.
    return list(itertools.dropwhile(_is_normalisation, calls))


def _classifiers(model: nn.Module, inputs: Tensor) -> list[nn.Module]:
    try:
        last = [found.module for found in find_classifiers(model, inputs)]
    except InputError:  # A feature extractor has none.
        return []
    return [module for module in last if max(getattr(module, "kernel_size", [1])) == 1]


def _is_normalisation(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and not any(p.ndim > 1 for p in module.parameters())


def _can_whiten(layer: Layer) -> bool:
    return isinstance(layer, nn.Linear) or (isinstance(layer, CONVOLUTIONS) and layer.groups == 1)


def _pass_through(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> None:
    weight = layer.weight.unflatten(0, (layer.groups, -1))
    count = min(weight.shape[1:3])
    identity = nn.init.dirac_(torch.empty_like(weight[0, :count]))
    if count == weight.shape[1] and max(layer.stride) > 1:
        # With no random filter left, a single tap would drop every position that the stride skips.
        window = weight.shape[3:].numel()
        identity = (identity.flatten(2).sum(2, keepdim=True) / window**0.5).expand(-1, -1, window)
    weight[:, :count] = identity.reshape(weight[0, :count].shape)
