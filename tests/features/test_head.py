import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from orthokit._core.errors import InputError
from orthokit.features import _head, fit_linear_head, fit_temperature


def clusters(count, width, seed=0):
    """Three uneven classes, with features of very different scales and far from the origin."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.tensor([0, 0, 1, 0, 2, 1]).repeat(count)[:count]
    features = torch.randn(3, width, generator=random)[labels] + torch.randn(count, width, generator=random)
    return (features + 5) * torch.logspace(-1, 1, width), labels


def refit(features, labels, kept, balance):
    """Every image's scores from scikit-learn's ridge regression on the kept ones."""
    features, labels = features.double().numpy(), labels.numpy()
    weights = compute_sample_weight("balanced" if balance else None, labels)
    variance = np.cov(features.T, aweights=weights, ddof=0).diagonal()
    scale = np.sqrt(variance + _head._VARIANCE_FLOOR * variance.mean())
    ridge = Ridge(_head._ALPHA * (variance / scale**2).sum())
    ridge.fit(features[kept] / scale, np.eye(3)[labels[kept]], weights[kept])
    return torch.from_numpy(ridge.predict(features / scale)).float()


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize(("count", "width"), [(12, 5), (30, 500), (450, 400)])
def test_the_head_is_scikit_learns_ridge(count, width, balance):
    features, labels = clusters(count, width)
    fit = fit_linear_head(features, labels, balance=balance)
    expected = refit(features, labels, np.ones(count, bool), balance)
    assert_close(features @ fit.weight.T + fit.bias, expected, atol=2e-4, rtol=0)


@given(
    folds=st.lists(st.sampled_from([-(2**62), 0, 1, 2, 7, 2**62]), min_size=6, max_size=30).filter(
        lambda folds: len(set(folds)) > 1
    ),
    width=st.sampled_from([2, 8, 60]),
    balance=st.booleans(),
)
def test_held_out_scores_are_those_of_a_refit_without_the_fold(folds, width, balance):
    folds, (features, labels) = torch.tensor(folds), clusters(len(folds), width)
    held_out = fit_linear_head(features, labels, folds, balance=balance).held_out
    for fold in folds.unique():
        expected = refit(features, labels, (folds != fold).numpy(), balance)
        assert_close(held_out[folds == fold], expected[folds == fold], atol=1e-3, rtol=1e-3)


def test_each_image_is_held_out_alone_by_default():
    features, labels = clusters(12, 40)
    expected = [refit(features, labels, np.arange(12) != row, False)[row] for row in range(12)]
    assert_close(fit_linear_head(features, labels).held_out, torch.stack(expected), atol=2e-4, rtol=0)


def test_copies_in_one_group_do_not_vouch_for_each_other():
    features, labels = torch.randn(100, 200).repeat(2, 1), torch.randint(2, (100,)).repeat(2)
    alone, grouped = (fit_linear_head(features, labels, f) for f in (None, torch.arange(100).repeat(2)))
    assert (alone.held_out.argmax(1) == labels).float().mean() > 0.9
    assert (grouped.held_out.argmax(1) == labels).float().mean() < 0.65


def test_the_head_is_calibrated_on_new_images(digits):
    features, labels = digits[0].flatten(1), digits[1]
    order = torch.randperm(len(labels))
    train, test = order[:200], order[200:]
    fit = fit_linear_head(features[train], labels[train])
    confidence, chosen = ((features[test] @ fit.weight.T + fit.bias) / fit.temperature).softmax(1).max(1)
    assert abs(confidence.mean() - (chosen == labels[test]).float().mean()) < 0.04


def test_one_image_a_class_is_enough_for_a_head():
    fit = fit_linear_head(torch.eye(3), torch.arange(3))
    assert (fit.weight.T + fit.bias).argmax(1).tolist() == [0, 1, 2]
    assert fit.temperature == 1


@pytest.mark.parametrize(
    ("features", "labels", "folds", "message"),
    [
        (torch.eye(3), [0, 0, 0], [0, 1, 2], "two classes"),
        (torch.eye(3), [0, 1, 1], [4, 4, 4], "not copies"),
        (torch.ones(3, 2), [0, 1, 1], [0, 1, 2], "the same for every image"),
        (torch.eye(3).log(), [0, 1, 1], [0, 1, 2], "NaN or infinity"),
    ],
)
def test_what_cannot_be_fitted_is_refused(features, labels, folds, message):
    with pytest.raises(InputError, match=message):
        fit_linear_head(features, torch.tensor(labels), torch.tensor(folds))


@pytest.mark.parametrize("temperature", [0.01, 1.0, 30.0])
def test_the_temperature_that_drew_the_labels_is_found(temperature):
    logits = 2 * torch.randn(20_000, 5)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.03)


def test_the_temperature_minimises_the_weighted_log_loss():
    scores, weights = torch.randn(5000, 4), torch.rand(5000)
    labels = (scores / (0.2 + weights[:, None])).softmax(1).multinomial(1)[:, 0]
    grid = torch.logspace(-0.5, 0.5, 200)
    losses = torch.stack([cross_entropy(scores / one, labels, reduction="none") @ weights for one in grid])
    assert fit_temperature(scores, labels, weights) == pytest.approx(grid[losses.argmin()].item(), rel=0.02)


def test_a_few_images_without_a_mistake_do_not_give_certainty():
    scores, labels = torch.eye(2).repeat(4, 1), torch.arange(2).repeat(4)
    # Laplace's rule of succession, after 8 successes.
    assert (scores / fit_temperature(scores, labels)).softmax(1).max() == pytest.approx(9 / 10, abs=1e-3)
