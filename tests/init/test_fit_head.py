import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as ReferenceRidge
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit.init import _ridge
from orthokit.init._ridge import Ridge


def streamed(features, labels, class_weights, min_alpha=0.0):
    fit = Ridge(class_weights, min_alpha)
    for batch in zip(features.split(16), labels.split(16), strict=True):
        fit.add(*batch)
    return fit


def noisy_problem(seed, samples, width):
    """Four classes, features of variance 1/i, and 20% label noise in the training split."""
    torch.manual_seed(seed)
    labels = torch.arange(samples + 4000) % 4
    features = torch.randn(len(labels), width) + (torch.randn(4, width) * 5 / width**0.5)[labels]
    features /= torch.arange(1, width + 1).sqrt()
    given = (labels[:samples] + (torch.rand(samples) < 0.2) * torch.randint(1, 4, (samples,))) % 4
    return (features[:samples], given), (features[samples:], labels[samples:])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("count", [40, 65, 500], ids=["fewer samples than features", "one more", "many more"])
def test_streamed_ridge_is_scikit_learns_at_the_best_alpha(digits, count, weighted, monkeypatch):
    monkeypatch.setattr(_ridge, "_BLOCK_COLUMNS", 24)
    features, labels = digits[0][:count].flatten(1) + 100, digits[1][:count]
    class_weights = torch.linspace(0.2, 5, 10).double() if weighted else torch.ones(10).double()
    fit = streamed(features, labels, class_weights)
    weight, bias = fit.solve()
    problem = features.double().numpy(), np.eye(10)[labels], class_weights[labels].numpy()
    reference = ReferenceRidge(alpha=fit.alpha).fit(*problem)
    np.testing.assert_allclose(weight, reference.coef_, atol=1e-9)
    np.testing.assert_allclose(bias, reference.intercept_, atol=1e-6)
    best = RidgeCV(np.logspace(-4, 3, 141)).fit(problem[0] - 100, *problem[1:]).alpha_
    assert abs(np.log10(fit.alpha / best)) < 0.1


@pytest.mark.parametrize("min_alpha", [0, 0.01])
def test_samples_beyond_those_held_out_are_fitted_in_bounded_memory(digits, monkeypatch, min_alpha):
    monkeypatch.setattr(_ridge, "_HELD_OUT", 300)
    monkeypatch.setattr(_ridge, "_BLOCK_ROWS", 100)
    features, labels = digits[0].flatten(1), digits[1]
    fit = streamed(features, labels, torch.ones(10), min_alpha)
    assert sum(len(labels) for _, labels in [fit.held_out, *fit.pending]) <= 400
    weight, _ = fit.solve()
    reference = ReferenceRidge(alpha=fit.alpha).fit(features.double(), np.eye(10)[labels])
    np.testing.assert_allclose(weight, reference.coef_, atol=1e-4)
    assert fit.alpha >= 0.999 * min_alpha * torch.linalg.matrix_norm(features - features.mean(0), 2) ** 2


@pytest.mark.parametrize(("samples", "width"), [(300, 512), (400, 64)])
def test_it_is_never_a_point_behind_scikit_learn(samples, width):
    for seed in range(25):
        train, (features, labels) = noisy_problem(seed, samples, width)
        ours = (ok.init.fit_head_(nn.Linear(width, 4), train)(features).argmax(1) == labels).double().mean()
        reference = RidgeClassifierCV(np.logspace(-3, 5, 33)).fit(train[0].double(), train[1])
        assert ours > reference.score(features.numpy(), labels.numpy()) - 0.01, seed


def test_balance_weighs_the_classes_as_scikit_learn_does():
    labels = (torch.arange(4000) % 20 == 0).long()
    features = torch.randn(4000, 5) + 0.6 * labels[:, None]
    plain, balanced = (
        ok.init.fit_head_(nn.Linear(5, 2), (features, labels), balance=balance)(features).argmax(1)
        for balance in (False, True)
    )
    reference = RidgeClassifierCV(np.logspace(-2, 4, 25), class_weight="balanced").fit(features, labels)
    assert (balanced.numpy() == reference.predict(features)).mean() > 0.995
    assert plain[labels == 1].float().mean() < 0.1 < 0.65 < balanced[labels == 1].float().mean()


@pytest.mark.parametrize("head", ["linear", "code", "convolution"])
@pytest.mark.parametrize("samples", [200, 1200])
def test_a_fitted_head_classifies_and_nothing_else_changes(digits, head, samples):
    images, labels = digits
    last = {
        "linear": [nn.Flatten(), nn.Linear(576, 10)],
        "code": [nn.Flatten(), ok.CodeHead(576, 10)],
        "convolution": [nn.Flatten(), nn.Unflatten(1, (576, 1, 1)), nn.Conv2d(576, 10, 1), nn.Flatten()],
    }
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), *last[head])
    body = {name: tensor.clone() for name, tensor in model[:3].state_dict().items()}
    ok.init.fit_head_(model, (images[:1200], labels[:1200]), samples=samples)
    confidence, predicted = model.eval()(images[1200:]).softmax(1).max(1)
    assert (predicted == labels[1200:]).float().mean() > (0.85 if samples == 200 else 0.92)
    assert confidence.mean() > 0.75
    assert_close(model[:3].state_dict(), body, rtol=0, atol=0)
