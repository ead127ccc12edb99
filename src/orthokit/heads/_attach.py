"""Giving a model another kind of head."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import nn

from orthokit._core.errors import InputError
from orthokit.heads._code_head import CodeHead
from orthokit.heads._osl import OSLHead
from orthokit.heads._swap import replace, swap_classifiers

Model = TypeVar("Model", bound=nn.Module)


def attach_code_head(
    model: Model,
    num_classes: int,
    example: Any = None,
    layer: str | Sequence[str] | None = None,
    **settings: Any,
) -> Model:
    """Replace every classifier in the model with a :class:`CodeHead`, and return the same model.

    A forward pass finds the classifiers and checks that the model then returns their scores unchanged.
    A ReLU or softmax module after a classifier is removed. If this fails, the model is left as it was.
    Build the optimiser afterwards.

    Args:
        example: A batch, a tuple of arguments or a mapping of keyword arguments. Image models,
            Hugging Face classifiers and plain MLPs need none.
        layer: The names of the modules to replace, if they are not found by themselves.
        settings: Passed to :class:`CodeHead`.

    >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2), nn.LogSoftmax(1))
    >>> [type(module).__name__ for module in attach_code_head(model, num_classes=10)]
    ['Linear', 'ReLU', 'CodeHead', 'Identity']
    """
    _attach(model, num_classes, lambda width: CodeHead(width, num_classes, **settings), example, layer)
    if _is_hugging_face(model) and _refuse_labels not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_refuse_labels, with_kwargs=True)
    return model


def attach_osl_head(
    model: Model, num_classes: int, example: Any = None, layer: str | Sequence[str] | None = None
) -> Model:
    """As :func:`attach_code_head`, with an :class:`OSLHead`."""
    return _attach(model, num_classes, lambda width: OSLHead(width, num_classes), example, layer)


def attach_linear_head(
    model: Model, num_classes: int, example: Any = None, layer: str | Sequence[str] | None = None
) -> Model:
    """As :func:`attach_code_head`, with a fresh ``nn.Linear``."""
    return _attach(model, num_classes, lambda width: nn.Linear(width, num_classes), example, layer)


def to_linear(model: nn.Module) -> nn.Module:
    """Return a copy of the model with plain ``nn.Linear`` heads and the same probabilities.

    >>> to_linear(nn.Sequential(CodeHead(32, 10)))[0]
    Linear(in_features=32, out_features=10, bias=True)
    """
    if isinstance(model, CodeHead | OSLHead):
        return model.to_linear()
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        if isinstance(module, CodeHead | OSLHead):
            replace(model, module, module.to_linear())
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _refuse_labels]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    return model


def _attach(
    model: Model,
    num_classes: int,
    make_head: Callable[[int], nn.Module],
    example: Any,
    layer: str | Sequence[str] | None,
) -> Model:
    swap_classifiers(model, make_head, example, layer)
    owners = [model, model.config] if _is_hugging_face(model) else [model]
    for owner in owners:
        for name in ("num_classes", "num_labels"):
            if getattr(owner, name, num_classes) != num_classes:
                setattr(owner, name, num_classes)
    return model


def _is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def _refuse_labels(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("labels") is not None:
        raise InputError(
            "With labels=, this model would compute plain cross-entropy and drop the code loss. Call it "
            "without labels and give its output to CodeLoss; for a Trainer, set "
            "compute_loss_func=CodeLoss(model)."
        )
