"""Replacing a model's classifiers, and checking that its output is then the new heads' own."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.hardware import is_out_of_memory
from orthokit._core.isolation import hooked, observable, probing
from orthokit.operators import (
    CONVOLUTIONS,
    Classifier,
    check_weights,
    find_classifiers,
    run,
    scores_of,
    with_guessed_example,
)

# Modules that often follow a classifier, and that a head is better without.
_REMOVABLE = (nn.ReLU, nn.Softmax, nn.LogSoftmax, nn.Sigmoid, nn.Dropout)


class Pooled(nn.Module):
    """A head in the place of a convolutional classifier: it scores the mean over positions."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> Tensor:
        scores = self.head(features.flatten(2).mean(2))
        return scores.view(*scores.shape, *[1] * (features.ndim - 2))


@observable()
def swap_classifiers(
    model: nn.Module, make_head: Callable[[int], nn.Module], example: Any, layer: str | Sequence[str] | None
) -> None:
    """Put ``make_head(in_features)`` in the place of each classifier. On failure the model is as it was."""
    check_weights(model)
    example = _working_example(model) if example is None else example
    layer = layer or _missing_timm_classifier(model)
    classifiers = _named(model, example, layer) if layer else find_classifiers(model, example)
    with ExitStack() as undo:
        heads = []
        for classifier in classifiers:
            convolutional = isinstance(classifier.module, CONVOLUTIONS)
            head = make_head(classifier.input_shape[1 if convolutional else -1])
            like = next(classifier.module.parameters(), next(model.parameters()))
            heads.append(head.to(like.device, like.dtype))
            replace(model, classifier.module, Pooled(head) if convolutional else head, undo)
        for training in (False, True):
            _repair_and_check(model, example, heads, training, undo)
        undo.pop_all()


def replace(model: nn.Module, old: nn.Module, new: nn.Module, undo: ExitStack | None = None) -> None:
    """Put ``new`` wherever the model holds ``old``, and tell ``undo`` how to reverse that."""
    if old is model:
        raise InputError("The model is a single layer, which cannot be replaced in place. Use a CodeHead.")
    new.train(old.training)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(name, new)
            if undo is not None:
                undo.callback(model.set_submodule, name, old)


def _working_example(model: nn.Module) -> Tensor:
    def attempt(example: Tensor) -> Tensor:
        run(model, example)
        return example

    # Training mode asks more of the input, as auxiliary classifiers run too.
    with probing(model, training=True), torch.no_grad():
        return with_guessed_example(model, attempt)


def _missing_timm_classifier(model: Any) -> list[str]:
    """Name the placeholder that timm leaves when it is asked for no classes."""
    placeholder = model.get_classifier() if hasattr(model, "get_classifier") else None
    return [name for name, part in model.named_modules() if part is placeholder and type(part) is nn.Identity]


def _named(model: nn.Module, example: Any, layer: str | Sequence[str]) -> list[Classifier]:
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [layer] if isinstance(layer, str) else list(layer)
    shapes: dict[nn.Module, torch.Size] = {}
    with (
        probing(model, training=True),
        torch.no_grad(),
        hooked(
            [modules[name] for name in names if name in modules],
            lambda module, inputs, _: shapes.update({module: inputs[0].shape}),
        ),
    ):
        run(model, example)
    for name in names:
        if name not in modules or modules[name] not in shapes:
            raise InputError(f"The model runs no layer {name!r}. Its last modules are {list(modules)[-4:]}.")
    return [Classifier(modules[name], shapes[modules[name]]) for name in names]


def _repair_and_check(
    model: nn.Module, example: Any, heads: list[nn.Module], training: bool, undo: ExitStack
) -> None:
    while True:
        scores, outputs, later = _watch(model, example, heads, training)
        expected = [*outputs, torch.stack(outputs).mean(0)] if outputs else []
        if all(any(_same(actual, candidate) for candidate in expected) for actual in scores):
            return
        if not later:
            raise InputError(
                f"This {type(model).__name__} changes its classifier's output before returning it (with "
                "log_softmax, a temperature or a sum of heads, say), or has no classifier. Return the "
                "classifier's output as it is, or name the layer to replace with layer=..."
            )
        replace(model, later[0], nn.Identity(), undo)


def _watch(
    model: nn.Module, example: Any, heads: list[nn.Module], training: bool
) -> tuple[list[Tensor], list[Tensor], list[nn.Module]]:
    """Return the model's scores, the heads' outputs, and the removable modules that only follow a head."""
    outputs: list[Tensor] = []
    follows: dict[nn.Module, bool] = {}
    heard: list[Tensor] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if module in heads:
            # A fresh head's scores are nearly equal, which would hide a softmax or a mix of two heads.
            heard.append(-1 - 4 * torch.rand_like(output))
            outputs.append(heard[-1].clone())
            return heard[-1]
        after_head = any(inputs[0].data_ptr() == tensor.data_ptr() for tensor in heard)
        follows[module] = follows.get(module, True) and after_head
        return None

    removable = [module for module in model.modules() if isinstance(module, _REMOVABLE)]
    with probing(model, training=training), torch.no_grad(), hooked([*heads, *removable], record):
        try:
            scores = scores_of(run(model, example))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The model does not run with its new head ({error}). Name the classifier with layer=..."
            ) from error
    return scores, outputs, [module for module, only_after in follows.items() if only_after]


def _same(actual: Tensor, expected: Tensor) -> bool:
    """Return whether ``actual`` is ``expected``, or the rows of it that a model picks from a sequence."""
    if actual.shape[-1] != expected.shape[-1] or actual.dtype != expected.dtype:
        return False
    rows, known = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (actual, expected))
    return bool(torch.isclose(rows[:8, None], known, rtol=1e-4).all(2).any(1).all())
