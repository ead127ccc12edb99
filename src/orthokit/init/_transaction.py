"""The promises that every initialiser keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of, in_mode, no_autocast, observable, seeded, snapshot
from orthokit.operators import (
    Layer,
    check_weights,
    embedding_weights,
    named_layers,
    stored_weight,
    weight_parameters,
    weight_problem,
)

Model = TypeVar("Model", bound=nn.Module)


@contextmanager
def transaction(model: nn.Module, seed: int, *, reads_weights: bool = True) -> Iterator[None]:
    """Run seeded, in evaluation mode and full precision. On any failure, put every weight back."""
    check_weights(model, finite=reads_weights)
    device = device_of(model)
    restore = snapshot([*model.parameters(), *model.buffers()])
    try:
        with (
            observable(),
            seeded(seed, device),
            in_mode(model, training=False),
            torch.no_grad(),
            no_autocast(device),
        ):
            yield
            if not all(parameter.isfinite().all() for parameter in model.parameters()):
                raise InputError("Some weights came out infinite or NaN. Check the scale of the inputs.")
    except BaseException:
        restore()
        raise


def settable_layers(model: nn.Module, *, parametrised: bool = False) -> list[Layer]:
    """Return the layers that compute with a trainable weight of their own, as it is stored.

    With ``parametrised``, also those whose weight is computed from trainable parameters.
    """
    seen = embedding_weights(model)
    layers = []
    for layer in named_layers(model).values():
        sources = weight_parameters(layer) if parametrised or stored_weight(layer) is not None else []
        if sources and seen.isdisjoint(sources) and not weight_problem(layer):
            seen.update(sources)
            layers.append(layer)
    if not layers:
        raise InputError("This model has no trainable Linear or Conv layer to initialise.")
    return layers


def is_trainable(module: nn.Module) -> bool:
    """Return whether none of the module's parameters is frozen."""
    return all(parameter.requires_grad for parameter in module.parameters())
