import math

import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, interpolate

import orthokit as ok
from orthokit.experiments import Difference
from orthokit.papers._findings import Findings, verdict
from orthokit.papers._sup_walsh_models import papers_model


@pytest.mark.parametrize(
    ("lead", "over_control", "expected"),
    [
        ((3, 1), (2, 1), "holds"),
        ((1, 0.5), (1, 0.5), "holds"),
        ((3, 1), (0.5, 1), "holds only against the untuned baseline"),
        ((3, 1), (-4, 1), "holds only against the untuned baseline"),
        ((0.5, 1), (2, 1), "does not hold"),
        ((-3, 1), (2, 1), "does not hold"),
        ((1, 1.5), (2, 1), "cannot tell"),
        ((9, math.inf), (9, math.inf), "cannot tell"),
        ((math.nan, math.nan), (2, 1), "cannot tell"),
    ],
)
def test_a_verdict_on_a_claimed_gain_of_two_points(lead, over_control, expected):
    assert verdict(Difference(*lead), Difference(*over_control), 2) == expected


def test_the_first_arm_is_the_baseline_and_the_last_is_the_control():
    scores = {"Plain": (90, 91, 90.6), "Method": (91, 92.2, 91.4), "Tuned": (93, 94.4, 93.2)}
    findings = Findings({"Accuracy": "accuracy"})
    findings.judge("set", {arm: [{"accuracy": x} for x in own] for arm, own in scores.items()}, "Method", 3)
    assert findings.verdicts == [
        "set: holds only against the untuned baseline. Method is +1.00 ± 0.50 against Plain, "
        "where the paper has +3.00, and -2.00 ± 0.50 against Tuned."
    ]


def test_only_the_central_claims_have_a_medium_scale(tmp_path):
    with pytest.raises(ok.InputError, match="ocl-accuracy, ocnn-accuracy, sup-walsh-accuracy"):
        ok.reproduce("ocl-beta", "medium", out=tmp_path)


@pytest.mark.parametrize(
    ("name", "only", "arms"), [("ocl", "cifar10", 3), ("ocnn", "cifar100", 4), ("sup-walsh", "mnist", 5)]
)
def test_the_medium_scale_gives_a_verdict(name, only, arms, tmp_path, write_folder, monkeypatch):
    monkeypatch.setattr("orthokit.papers._sup_walsh._steps", lambda _: 2)
    data = {only: write_folder(tmp_path / "data", {"a": 0, "b": 1}, count=60)}
    chosen = ["mlp"] if name == "sup-walsh" else []
    result = ok.reproduce(
        f"{name}-accuracy", "medium", data=data, epochs=1, seeds=2, only=chosen, out=tmp_path, progress=False
    )
    assert len(result.table.rows) == arms
    assert sum(note.startswith("- Verdict on") for note in result.notes) == 1


def test_squeezenets_scores_outlive_the_papers_first_steps():
    digits, model = load_digits(), papers_model("squeezenet", 10)
    images = interpolate(torch.tensor(digits.images[:320, None]).float() * 255 / 16, 64, mode="bilinear")
    optimizer = torch.optim.SGD(model.parameters(), 3e-5)
    for batch, labels in zip(images.split(8), torch.tensor(digits.target[:320]).split(8), strict=True):
        optimizer.zero_grad()
        cross_entropy(scores := model(batch), labels).backward()
        optimizer.step()
    assert (scores > 0).float().mean() > 0.5


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("sup-walsh-accuracy", "Choose from alexnet, .*mlp"),
        ("ocl-latents", "Leave"),
        ("ocnn-inpainting", "Leave"),
    ],
)
def test_a_misspelt_choice_is_refused_before_any_run(name, advice, tmp_path):
    with pytest.raises(ok.InputError, match=f"--only mpl matches nothing.*{advice}"):
        ok.reproduce(name, "smoke", only=["mpl"], out=tmp_path, progress=False)
    assert not list(tmp_path.glob("*/runs.jsonl"))
