import numpy as np
import pytest
import torch
from scipy.spatial.distance import squareform
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE, _t_sne
from torch import nn

import orthokit as ok
from orthokit.analysis import _tsne


def sets_of(digits, count, size):
    points = digits[0][: count * size].view(count, size, -1).double()
    return points, torch.cdist(points, points).square()


def test_affinities_and_gradient_are_scikit_learns(digits):
    _, distances = sets_of(digits, 3, 10)
    joint, points = _tsne.affinities(distances, 5.0), torch.randn(2, 10, 3).double()
    gradient = _tsne.divergence_gradient(points, joint.permute(1, 2, 0))
    for index in range(3):
        theirs = _t_sne._joint_probabilities(distances[index].numpy(), 5.0, 0)
        np.testing.assert_allclose(joint[index], squareform(theirs), atol=1e-5)
        slope = _t_sne._kl_divergence(points[..., index].T.flatten().numpy(), theirs, 1, 10, 2)[1]
        np.testing.assert_allclose(gradient[..., index].T.flatten(), slope, atol=1e-4)


@pytest.mark.parametrize("size", [10, 40])
def test_embeddings_reach_scikit_learns_objective(digits, size):
    points, distances = sets_of(digits, 12, size)
    joint = [squareform(one, checks=False) for one in _tsne.affinities(distances, 5.0).numpy()]

    def median_divergence(embeddings):
        pairs = zip(embeddings, joint, strict=True)
        return np.median(
            [_t_sne._kl_divergence(np.ravel(y).astype(float), p, 1, size, 2)[0] for y, p in pairs]
        )

    theirs = median_divergence(
        TSNE(perplexity=5, random_state=0).fit_transform(one.numpy()) for one in points
    )
    assert median_divergence(_tsne.tsne(distances.float(), 5.0).numpy()) < 1.15 * theirs


def test_principal_components_are_scikit_learns(digits):
    points, distances = sets_of(digits, 1, 10)
    ours = _tsne.principal_components(distances)[0, :, :2]
    np.testing.assert_allclose(ours.abs(), np.abs(PCA(2).fit_transform(points[0])), atol=1e-9)


@pytest.mark.parametrize("classes", [3, 200])
def test_tsne_serves_few_and_many_classes(digits, classes):
    points = _tsne.tsne(sets_of(digits, 1, classes)[1].float(), min(5.0, classes - 1))[0]
    assert torch.pdist(points).min() > 0
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, classes))
    ok.init.sup_walsh_(model, (digits[0], torch.arange(1797) % classes), steps=2)
    assert model[1].weight.isfinite().all()


@pytest.mark.filterwarnings("ignore", "error:compatibility_layout")
@pytest.mark.parametrize(
    ("projection", "classes", "steps", "rows"),
    [
        ("tsne", 2, 60, "fixed"),
        ("tsne", 10, 60, "random"),
        ("one-hot", 10, 60, "fixed"),
        ("umap", 10, 2, "random"),
    ],
)
def test_the_model_is_kept_at_its_lowest_loss(digits, projection, classes, steps, rows):
    images, labels = digits
    model, seen = nn.Sequential(nn.Flatten(), nn.Linear(64, classes)), []

    def record(layer, _, scores):
        if layer.training:
            seen.append(
                (nn.functional.cross_entropy(scores, torch.arange(classes)).item(), layer.weight.clone())
            )

    model[1].register_forward_hook(record)
    data = images[labels < classes], labels[labels < classes]
    threads = torch.get_num_threads()
    ok.init.sup_walsh_(model, data, steps=steps, rate=1e-2, projection=projection, rows=rows)
    assert torch.get_num_threads() == threads
    lowest, weight = min(seen, key=lambda pair: pair[0])
    assert len(seen) == steps
    assert torch.equal(model[1].weight, weight)
    assert projection == "umap" or lowest < seen[0][0] / 2
