"""Running a model to learn the order of its layers, and which of them make its output."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import hooked, probing
from orthokit.operators._geometry import CONVOLUTIONS, LAYERS


class HeadModule(nn.Module):
    """A module that makes class scores. It counts as one layer, whatever it holds."""


class Call(NamedTuple):
    """One run of a layer. Its ``output`` is a leaf of the autograd graph."""

    module: nn.Module
    input: Tensor
    output: Tensor


class Classifier(NamedTuple):
    """A layer that makes class scores, and the shape of what it was given."""

    module: nn.Module
    input_shape: torch.Size


def run(model: nn.Module, example: Any) -> Any:
    """Call the model on a tensor, a tuple of arguments or a mapping of keyword arguments."""
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if isinstance(example, tuple) else model(example)


def scores_of(output: Any) -> list[Tensor]:
    """Return a model's main class scores, followed by any auxiliary ones."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, tuple | list):
        tensors = [part for part in output if isinstance(part, Tensor)]
        scores = [tensor for tensor in tensors if tensor.shape == tensors[0].shape]
    else:
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        scores = [logits] if isinstance(logits, Tensor) else []
    if not scores:
        raise InputError(
            f"Found no class scores in a {type(output).__name__}. "
            "The model must return a tensor, a tuple of tensors, or something with logits."
        )
    return scores


def pool_features(classifier: nn.Module, features: Tensor, count: int) -> Tensor:
    """Return a classifier's input for ``count`` samples as ``(count, width)``, averaged over positions."""
    features = features.movedim(1, -1) if isinstance(classifier, CONVOLUTIONS) else features
    return features.reshape(count, -1, features.shape[-1]).mean(1)


def trace(model: nn.Module, example: Any, *, training: bool) -> tuple[list[Call], Any]:
    """Return the calls of the model's layers and embeddings in order, and its output.

    Each call's output is cut from the autograd graph, so a tensor leads back only to the nearest layers.
    """
    kinds = (*LAYERS, HeadModule, nn.Embedding)
    calls: list[Call] = []

    def cut(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if not (inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor)):
            return output
        calls.append(Call(module, inputs[0], output.detach().requires_grad_()))
        return calls[-1].output.clone()  # An in-place activation may follow.

    layers = [module for module in model.modules() if isinstance(module, kinds)]
    with probing(model, training=training), hooked(layers, cut), torch.enable_grad():
        return calls, run(model, example)


def sources(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Return the leaves of the autograd graph that these tensors were computed from."""
    pending, seen = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def find_classifiers(model: nn.Module, example: Any) -> list[Classifier]:
    """Return the weighted layers that come last on the way to the model's scores, the main one first.

    Both modes are run, because auxiliary classifiers run only in training.
    """
    found: dict[nn.Module, Classifier] = {}
    for training in (False, True):
        calls, output = trace(model, example, training=training)
        scores = scores_of(output)
        reached = sources(scores)
        for module, inputs, outputs in reversed(calls):
            if outputs in reached and not isinstance(module, nn.Embedding):
                width = outputs.shape[1 if isinstance(module, CONVOLUTIONS) else -1]
                if width in (scores[0].shape[1:] or [1]):
                    found.setdefault(module, Classifier(module, inputs.shape))
    if not found:
        raise InputError(
            f"Found no Linear or Conv layer that makes this {type(model).__name__}'s class scores. "
            'Name it, as in layer="classifier.1".'
        )
    return list(found.values())
