"""A classifier fitted to the features that a model already makes."""

import torch
from torch import Tensor, nn

from orthokit._core.batches import Data
from orthokit._core.errors import InputError
from orthokit._core.isolation import hooked
from orthokit.heads import CodeHead, default_sharpness, find_classifiers
from orthokit.init._ridge import Ridge
from orthokit.init._sample import Sample, draw
from orthokit.init._transaction import Model, transaction
from orthokit.operators import CONVOLUTIONS, Layer, pool_features, stored_weight

# Input entries in a batch. More would only add to the memory that activations take.
_BATCH_ENTRIES = 2**21


def fit_head_(
    model: Model, data: Data, *, samples: int = 5000, balance: bool = False, seed: int = 0
) -> Model:
    """Fit the model's classifier by ridge regression, and change nothing else.

    This is the start for a pretrained body. A linear head is fitted to the classes, and a code head's
    projection to their codes. The regulariser minimises the exact leave-one-out error, in float64.

    Args:
        data: A loader or an ``(inputs, labels)`` pair.
        samples: How many are used, drawn as evenly from the classes as their sizes allow.
        balance: Weigh samples so that every class counts alike, however few it has.

    >>> inputs, labels = torch.eye(3).repeat(4, 1), torch.arange(3).repeat(4)
    >>> fit_head_(nn.Linear(3, 3), (inputs, labels))(inputs[:3]).argmax(1).tolist()
    [0, 1, 2]
    """
    with transaction(model, seed):
        sample = draw(data, samples, model, every_class=True)
        classifiers = [found.module for found in find_classifiers(model, sample.inputs(slice(2)))]
        if not all(map(fitted_layer, classifiers)):
            raise InputError(
                "Only a trainable Linear, 1×1 convolution or CodeHead with a projection can be fitted, "
                f"and this model's classifier is {classifiers[0]}."
            )
        fit_classifiers(model, classifiers, sample, balance=balance)
    return model


def fit_classifiers(
    model: nn.Module,
    classifiers: list[nn.Module],
    sample: Sample,
    *,
    balance: bool = False,
    min_alpha: float = 0.0,
    confidence: float = 1.0,
) -> None:
    """Fit each of the classifiers that runs in evaluation mode. ``confidence`` scales its scores."""
    counts = sample.labels.bincount().double()
    classes, class_weights = len(counts), counts.mean() / counts if balance else torch.ones_like(counts)
    fits = {classifier: Ridge(class_weights, min_alpha) for classifier in classifiers}

    def collect(classifier: nn.Module, inputs: tuple[Tensor, ...], _: Tensor) -> None:
        fits[classifier].add(pool_features(classifier, inputs[0], len(labels)), labels)

    size = min(256, max(2, _BATCH_ENTRIES // sample.source[0].numel()))
    with hooked(classifiers, collect):
        for inputs, labels in sample.batches(size):  # noqa: B007
            model(inputs)
    for classifier, fit in fits.items():
        if fit.count and (layer := fitted_layer(classifier)):
            weight, bias = fit.solve()
            bias = bias - 1 / classes
            if isinstance(classifier, CodeHead):
                codes = classifier.codes.to(weight.device).to(weight.dtype)
                weight, bias = codes.T @ weight, codes.T @ bias + codes.mean(0) / confidence
            else:  # As confident as a code head would be.
                weight, bias = (2 * default_sharpness(classes) * part for part in (weight, bias))
            layer.weight.copy_(confidence * weight.reshape(layer.weight.shape))
            if layer.bias is not None:
                layer.bias.copy_(confidence * bias)


def fitted_layer(classifier: nn.Module) -> Layer | None:
    """Return the layer of a classifier that a fit would set, if it has one."""
    layer = classifier.projection if isinstance(classifier, CodeHead) else classifier
    if not isinstance(layer, (nn.Linear, *CONVOLUTIONS)) or (weight := stored_weight(layer)) is None:
        return None
    return layer if weight.requires_grad and weight.shape[2:].numel() == 1 else None
