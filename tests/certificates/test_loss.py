"""The margin loss against its formula, and in a user's own loop."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import orthokit as ok

LABELS = torch.tensor([0, 3, 3, 1, 2])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), ok.nn.MaxMin(), nn.Linear(6, 4)).double()


@pytest.mark.parametrize(
    ("progress", "margin", "power"), [(0, 0.3, 0), (torch.tensor(0.25), 0.65, 0.25), (0.8, 1, 0.5)]
)
def test_it_is_the_loss_of_each_rivals_worst_features(model, progress, margin, power):
    features, head = torch.randn(5, 6).double(), model[-1]
    unit, expected = 0.2 * head.weight.norm() / 2, 0
    for point, label in zip(features, LABELS, strict=True):
        rivals = [rival for rival in range(4) if rival != label]
        moves = nn.functional.normalize(head.weight[rivals] - head.weight[label])
        worst = head(point + margin * moves)
        chance = 1 / (1 + ((worst[range(3), rivals] - worst[:, label]) / unit).exp().sum())
        expected += 0.2 / 5 * ((1 - chance**power) / power if power else -chance.log())
    actual = ok.CertifiedLoss(model, 1, margin=1, temperature=0.2, saturation=0.5)(
        head(features), LABELS, progress
    )
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, head.weight), torch.autograd.grad(expected, head.weight))


def test_equal_rows_give_a_finite_gradient(model):
    model[-1].weight.data[1] = model[-1].weight.data[0]
    criterion = ok.CertifiedLoss(model, 0.5)
    criterion(model(torch.randn(5, 6).double()), LABELS).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert not list(criterion.parameters())


@pytest.mark.parametrize(
    "settings",
    [{"radius": 0}, {"radius": float("nan")}, {"margin": -1}, {"temperature": 0}, {"saturation": 2}],
)
def test_bad_settings_are_named(model, settings):
    with pytest.raises(ok.InputError, match=next(iter(settings))):
        ok.CertifiedLoss(model, **{"radius": 1} | settings)


def test_other_heads_and_soft_labels_are_refused(model):
    with pytest.raises(ok.InputError, match="CodeHead"):
        ok.CertifiedLoss(ok.CodeHead(4, 3, family="hadamard", project=False), 1)
    with pytest.raises(ok.InputError, match="integer label"):
        ok.CertifiedLoss(model, 1)(torch.zeros(5, 4), torch.zeros(5, 4))
