"""Every option changes what is learnt or how it is scored, or is refused."""

import dataclasses

import numpy as np
import pytest
import torch

import orthokit as ok
from orthokit.config.options import LOCAL

VALUES = {
    **{"validation": 0.3, "share": 0.7, "model": "compact", "stages": 2, "width": 0.1, "size": 12},
    **{"certify": "1/4", "head": "osl", "codes": "gold", "code_length": 32, "sharpness": 2.0, "beta": 0.6},
    **{"members": 2, "penalty": "srip", "strength": 0.1, "squared": False, "layers": "all", "init": "lsuv"},
    **{"optimizer": "sgd", "epochs": 2, "batch_size": 8, "rate": 0.05, "schedule": "steps", "momentum": 0.5},
    **{"weight_decay": 0.02, "label_smoothing": 0.05, "balance": True, "shift": 1, "flip": True, "cutout": 3},
    **{"augment": "photo", "transform": torch.sqrt, "tta": True, "seed": 1, "precision": "bfloat16"},
    "pretrained": False,
}
# These matter only with an unreadable file, or an epoch that is worse than an earlier one. See below.
CONDITIONAL = {"skip_unreadable", "keep"}
QUIET = {"precision": "float32", "device": "cpu", "report": False, "progress": False, "overwrite": True}


@pytest.fixture(scope="module")
def uneven(digits):
    rows = torch.cat(
        [(digits[1] == digit).nonzero()[:count, 0] for digit, count in ((3, 45), (8, 15), (9, 25))]
    )
    return digits[0][rows], digits[1][rows]


@pytest.fixture(scope="module", params=["from scratch", "few photos"])
def outcome(request, uneven, pretrained, tmp_path_factory):
    """Return a function from options to the probabilities that they give, and what it gives with none."""
    base = {"width": 0.0625, "epochs": 3} if request.param == "from scratch" else {"model": pretrained}
    folder = tmp_path_factory.mktemp("options")

    def outcome(**options):
        options = QUIET | base | options
        own = options.get("model") if callable(options.get("model")) else None
        return ok.load(ok.train(uneven, out=folder, **options), model=own).probabilities(uneven[0])

    plain = outcome()
    assert torch.equal(plain, outcome())
    return outcome, plain, request.param


def test_every_option_is_listed():
    assert {field.name for field in dataclasses.fields(ok.Options)} == {*VALUES, *CONDITIONAL, *LOCAL}


@pytest.mark.parametrize("name", VALUES)
def test_an_option_takes_effect_or_is_refused(outcome, name):
    train, plain, path = outcome
    if (name, path) == ("pretrained", "from scratch"):
        pytest.skip("It asks for what this path does already.")
    try:
        changed = train(**{name: VALUES[name]})
    except ok.InputError as error:
        assert name.replace("_", "-") in str(error)  # noqa: PT017
    else:
        assert not torch.equal(changed, plain)


@pytest.mark.parametrize("name", ["rate", "shift", "augment", "weight_decay", "penalty"])
def test_an_option_of_the_steps_is_refused_with_no_steps(uneven, pretrained, tmp_path, name):
    with pytest.raises(ok.InputError, match="no effect with --epochs 0"):
        ok.train(uneven, out=tmp_path, model=pretrained, epochs=0, **QUIET | {name: VALUES[name]})


def test_keep_best_keeps_the_best_epoch_and_needs_validation(uneven, tmp_path):
    options, rows = QUIET | {"width": 0.0625, "epochs": 12, "keep": "best", "out": tmp_path}, []
    run = ok.train(uneven, callbacks=[rows.append], **options)
    assert run.metrics["kept_epoch"] == 1 + np.argmax([row["validation_accuracy"] for row in rows]) < 12
    with pytest.raises(ok.InputError, match="needs validation"):
        ok.train(uneven, validation=0, **options)


@pytest.mark.parametrize("path", ["linear", "code", "frozen"])
def test_balance_finds_a_rare_class(digits, pretrained, tmp_path, path):
    (images, labels), random = digits, torch.Generator().manual_seed(0)
    images = (images + 0.5 * torch.randn(images.shape, generator=random)).clamp(0, 1)
    threes, eights = images[labels == 3], images[labels == 8]
    np.savez(
        data := tmp_path / "uneven.npz",
        x_train=torch.cat([threes[:120], eights[:10]]),
        y_train=[0] * 120 + [1] * 10,
        x_test=torch.cat([threes[120:170], eights[120:170]]),
        y_test=[0] * 50 + [1] * 50,
    )
    options = {"model": pretrained} if path == "frozen" else {"head": path, "width": 0.125, "epochs": 10}
    plain, balanced = (
        ok.train(data, out=tmp_path / "run", balance=balance, **QUIET | options).metrics["test_accuracy"]
        for balance in (False, True)
    )
    assert balanced > plain + 0.05


def test_a_wrong_name_gets_the_nearest_and_lr_is_the_rate():
    assert ok.Options.from_keywords({"lr": 0.3}).rate == 0.3
    for wrong, right in {"epoch": "epochs", "learning_rate": "rate", "callback": "callbacks"}.items():
        with pytest.raises(ok.InputError, match=f"Try {right}"):
            ok.train("digits", **{wrong: 1})
