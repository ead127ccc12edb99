"""What the trainer needs of each head: how to attach it, its loss, and its defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss

from orthokit._core.registry import HEADS, lookup
from orthokit.codes import codebook
from orthokit.heads._attach import attach_code_head, attach_linear_head, attach_osl_head
from orthokit.heads._code_head import default_sharpness
from orthokit.heads._ensemble import CodeEnsemble, joint_length
from orthokit.heads._loss import DEFAULT_BETA, CodeLoss
from orthokit.operators import scores_of

Criterion = Callable[[Any, Tensor], Tensor]


class LinearKind:
    """A learned linear layer with cross-entropy. Other kinds override what differs."""

    options: tuple[str, ...] = ()
    """The options that only some heads read, and that this one does."""
    defaults: Mapping[str, Any] = {}
    network: str | None = None
    """The only network that can take this head, if there is one."""
    fittable = True
    """Whether ``fit_head_`` can set it."""

    def arguments(self, classes: int, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the head's settings, which the model file stores."""
        return {}

    def attach(self, bodies: list[nn.Module], classes: int, example: Tensor, **arguments: Any) -> nn.Module:
        """Return the model with this head."""
        return attach_linear_head(bodies[0], classes, example)

    def criterion(self, model: nn.Module, counts: Tensor, options: Mapping[str, Any]) -> Criterion:
        """Return the loss, given each class's count of training images."""
        smoothing = options["label_smoothing"]
        if not options["balance"]:
            return lambda output, labels: cross_entropy(
                scores_of(output)[0], labels, label_smoothing=smoothing
            )
        prior = counts.clamp_min(1) / counts.clamp_min(1).sum()

        def adjusted(output: Any, labels: Tensor) -> Tensor:
            # Smoothed evenly, a rare class would get more than its adjustment takes away, on every image.
            logs = (scores_of(output)[0].float() + prior.log()).log_softmax(1)
            return (1 - smoothing) * nll_loss(logs, labels) - smoothing * (logs * prior).sum(1).mean()

        return adjusted


class OSLKind(LinearKind):
    fittable = False

    def attach(self, bodies: list[nn.Module], classes: int, example: Tensor, **arguments: Any) -> nn.Module:
        return attach_osl_head(bodies[0], classes, example)


class CodeKind(LinearKind):
    options: tuple[str, ...] = ("codes", "code_length", "sharpness", "beta", "members")
    defaults: Mapping[str, Any] = {"beta": DEFAULT_BETA}

    def arguments(self, classes: int, options: Mapping[str, Any]) -> dict[str, Any]:
        length = options["code_length"] or joint_length(classes, options["codes"], options["members"])
        sharpness = options["sharpness"] or default_sharpness(classes)
        return {"length": length, "family": options["codes"], "sharpness": sharpness, "project": True}

    def attach(self, bodies: list[nn.Module], classes: int, example: Tensor, **arguments: Any) -> nn.Module:
        if len(bodies) > 1:
            return CodeEnsemble(bodies, classes, example, **arguments)
        return attach_code_head(bodies[0], classes, example, **arguments)

    def criterion(self, model: nn.Module, counts: Tensor, options: Mapping[str, Any]) -> Criterion:
        return CodeLoss(
            model,
            options["beta"],
            label_smoothing=options["label_smoothing"],
            class_counts=counts if options["balance"] else None,
            logit_adjustment=float(options["balance"]),
        )


class OCLKind(CodeKind):
    """The code head exactly as published."""

    options = ("beta",)
    defaults: Mapping[str, Any] = {"beta": 0.9, "label_smoothing": 0.0}
    network = "ocl"

    def arguments(self, classes: int, options: Mapping[str, Any]) -> dict[str, Any]:
        length = max(255, codebook(classes, family="kasami").shape[1])
        return {"length": length, "family": "kasami", "sharpness": length / 2, "project": False}


def head_kind(name: str) -> LinearKind:
    """Return the head that is registered under a name."""
    return lookup(HEADS, name)()
