import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.metrics import calinski_harabasz_score

import orthokit as ok


def test_separation_agrees_with_scipy_and_scikit_learn(digits):
    images, labels = digits
    features = images.flatten(1).double().numpy()
    centroids = np.stack([features[labels == label].mean(0) for label in range(10)])
    ratio = calinski_harabasz_score(features, labels) * 9 / (len(labels) - 10)
    found = ok.analysis.class_separation(images, labels)
    assert found.centroid_distance == pytest.approx(pdist(centroids).sum())
    assert found.between_share == pytest.approx(ratio / (1 + ratio))
    assert found.centroid_cosine == pytest.approx(np.abs(1 - pdist(centroids, "cosine")).mean())
    assert ok.analysis.class_separation(8 * images + 1, labels).between_share == pytest.approx(
        found.between_share
    )
