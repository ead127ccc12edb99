"""Running a model to learn which layers make its class scores."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.isolation import device_of, hold_statistics, hooked, in_mode, seeded, snapshot
from orthokit.heads._code_head import CodeHead
from orthokit.heads._osl import OSLHead
from orthokit.operators import CONVOLUTIONS, LAYERS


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


@contextmanager
def probing(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Let the model run in either mode without changing its statistics or the random state."""
    restore = snapshot(model.buffers())
    with seeded(0, device_of(model)), in_mode(model, training=training):
        hold_statistics(model)  # A batch norm refuses to train on one sample.
        try:
            yield
        finally:
            restore()


def find_classifiers(model: nn.Module, example: Any) -> list[Classifier]:
    """Return the weighted layers that come last on the way to the model's scores, the main one first.

    Every layer's output is cut from the autograd graph, so that the scores lead back to the last ones only.
    Both modes are run, because auxiliary classifiers run only in training.
    """
    candidates = [module for module in model.modules() if isinstance(module, (*LAYERS, CodeHead, OSLHead))]
    calls: list[tuple[Classifier, Tensor]] = []

    def cut(module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if not (inputs and isinstance(output, Tensor)):
            return output
        leaf = output.detach().requires_grad_()
        calls.append((Classifier(module, inputs[0].shape), leaf))
        return leaf.clone()  # An in-place activation may follow.

    found: dict[nn.Module, Classifier] = {}
    for training in (False, True):
        calls.clear()
        with probing(model, training=training), hooked(candidates, cut), torch.enable_grad():
            scores = scores_of(run(model, example))
            reached = _leaves(scores)
        for call, leaf in reversed(calls):
            width = leaf.shape[1] if isinstance(call.module, CONVOLUTIONS) else leaf.shape[-1]
            if id(leaf) in reached and width in (scores[0].shape[1:] or [1]):
                found.setdefault(call.module, call)
    if not found:
        raise InputError(
            f"Found no Linear or Conv layer that makes this {type(model).__name__}'s class scores. "
            'Name it, as in layer="classifier.1".'
        )
    return list(found.values())


def _leaves(tensors: list[Tensor]) -> set[int]:
    """Return the ids of the leaf tensors that these were computed from."""
    pending, seen = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
