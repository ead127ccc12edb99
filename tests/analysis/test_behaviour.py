"""Each measure of a model's behaviour, on a case whose answer is known."""

import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit import analysis


def test_simba_needs_as_many_steps_as_a_linear_margin_allows():
    model = nn.Linear(16, 2)
    model.weight.data, model.bias.data = (
        torch.stack([torch.ones(16), torch.zeros(16)]),
        torch.tensor([0, 7.1]),
    )
    inputs = torch.full((3, 16), 0.5)
    inputs[2] = 1
    # The margin of 0.9 falls by 0.2 with each query. The second is wrong already, and the third out of reach.
    found = analysis.simba(model, inputs, torch.tensor([0, 1, 0]))
    assert (found.queries.tolist(), found.fooled.tolist()) == ([5, 0, 16], [True, True, False])
    assert model(found.inputs).argmax(1).tolist() == [1, 0, 0]
    # From the other side, each step is found at the second try.
    assert analysis.simba(model, inputs[:1] - 0.1, torch.tensor([1])).queries.item() == 8
    assert analysis.simba(model, inputs[:1] - 0.1, torch.tensor([1]), queries=5).queries.item() == 5


def test_retrieval_matches_scikit_learns_neighbours(digits):
    features, labels = digits[0][:400].flatten(1) + torch.randn(400, 64), digits[1][:400]
    nearest = NearestNeighbors(n_neighbors=5, metric="cosine").fit(features).kneighbors()[1]
    hits = labels[nearest] == labels[:, None]
    found = analysis.retrieval(features, labels)
    assert found.top == pytest.approx({1: hits[:, 0].numpy().mean(), 5: hits.numpy().any(1).mean()})
    assert analysis.retrieval(torch.eye(10)[labels], labels).nmi == pytest.approx(1)


def test_dissection_finds_the_channel_that_sees_each_colour():
    masks = torch.zeros(20, 2, 10, 10, dtype=torch.bool)
    masks[:10, 0, :2, :5], masks[10:, 1, 5:, 8:] = True, True
    layer = nn.Conv2d(2, 4, 1, bias=False)
    layer.weight.data = torch.tensor([[0.0, 1], [1, 0], [1, 0], [0, 0]])[..., None, None]
    found = analysis.dissect(nn.Sequential(layer), "0", (masks.float(), masks), top=0.1)
    assert found.overlap.tolist() == [[0, 1], [1, 0], [1, 0], [0, 0]]
    assert found.detectors().tolist() == [2, 1]


def test_frechet_distance_matches_the_matrix_root():
    first, second = torch.randn(200, 6).double() @ torch.randn(6, 6).double(), torch.rand(300, 6).double()
    one, other = np.cov(first.T.numpy()), np.cov(second.T.numpy())
    expected = (first.mean(0) - second.mean(0)).square().sum() + np.trace(
        one + other - 2 * scipy.linalg.sqrtm(one @ other)
    )
    assert analysis.frechet_distance(first, second) == pytest.approx(expected.item())


@pytest.mark.parametrize("rectifier", [nn.ReLU(), nn.ReLU(inplace=True)])
def test_guided_backpropagation_stops_negative_gradients(rectifier):
    model, inputs = nn.Sequential(nn.Linear(12, 9), rectifier, nn.Linear(9, 3)), torch.randn(1, 12)
    maps = (model[2].weight.clamp_min(0) * (model[0](inputs) > 0)) @ model[0].weight
    assert_close(analysis.channel_correlations(model, "2", inputs), torch.corrcoef(maps))
    assert model[0].weight.grad is None


def test_a_survey_reads_latents_margins_and_distances_from_the_codes():
    model, inputs, labels = nn.Sequential(ok.CodeHead(5, 3)), torch.randn(50, 5), torch.arange(50) % 3
    found = analysis.survey(model, list(zip(inputs.split(4), labels.split(4), strict=True)), keep=10)
    with torch.no_grad():
        latents, scores = model[0].latent(inputs), model(inputs)
    assert len(found.rows) == 10
    assert_close(found.latents, latents[found.rows])
    assert_close(found.mean_latents[1], latents[labels == 1].mean(0))
    assert_close(found.misfit, (scores[range(50), labels] / -model[0].sharpness).sqrt())
    assert torch.equal(found.margins > 0, scores.argmax(1) == labels)
