import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as ReferenceRidge
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit.init._ridge import Ridge


@pytest.mark.parametrize("count", [40, 500], ids=["fewer samples than features", "more"])
def test_streamed_ridge_is_scikit_learns(digits, count):
    features, labels = digits[0][:count].flatten(1) + 100, digits[1][:count]
    fit = Ridge(10)
    for batch in zip(features.split(16), labels.split(16), strict=True):
        fit.add(*batch)
    weight, bias = fit.solve(least=2.0)
    largest = torch.linalg.matrix_norm(features - features.mean(0), 2).item() ** 2
    reference = ReferenceRidge(alpha=2 * largest).fit(features.double(), np.eye(10)[labels])
    np.testing.assert_allclose(weight, reference.coef_, atol=1e-6)
    np.testing.assert_allclose(bias, reference.intercept_, atol=1e-3)
    assert sum(len(labels) for _, labels in fit.waiting) <= 64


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
