"""Choose the frozen body, its pooled blocks, the image size, mirrored views and the head, for all five sets.

Only training photos are used: the first 40 of each class. Each draw fits 10 a class and scores the others.
The flowers have only 10, so a draw fits 8. Every row has the same draws. photos.py describes ``SETS``.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from photo_features import DINO, PLAIN_DINO, POOLS, RESNET, features
from photos import TEST_PHOTOS
from timing import header, row
from torch.nn.functional import normalize, one_hot

from orthokit.features._head import _ALPHA, _VARIANCE_FLOOR

DEFAULT = {5: "mean std", 8: "mean std", 11: "mean std", 12: "class"}
SIDE = 154


def pooled(tokens, blocks):
    """Join the named pools of each numbered block."""
    parts = [tokens[:, n - 1, POOLS.index(pool)] for n, pools in blocks.items() for pool in pools.split()]
    return torch.cat(parts, 1)


def standardised(train, test):
    mean = train.mean(0)
    variance = (train - mean).square().mean(0)
    scale = (variance + _VARIANCE_FLOOR * variance.mean()).rsqrt()
    return (train - mean) * scale, (test - mean) * scale


def ridge(train, labels, test, alphas=(_ALPHA,), scale=standardised):
    """``fit_linear_head`` in its dual form. Of several penalties, take the least leave-one-out error's."""
    train, test = scale(train, test)
    gram, targets = train @ train.T, one_hot(labels) - one_hot(labels).float().mean(0)
    eye = torch.eye(len(gram))
    inverses = [(gram + alpha * gram.diagonal().mean() * eye).inverse() for alpha in alphas]

    def error(inverse):
        return (inverse @ targets / (inverse - inverse.mean(0)).diagonal()[:, None]).square().sum()

    return test @ (train.T @ (min(inverses, key=error) @ targets))


def logistic(train, labels, test):
    from sklearn.linear_model import LogisticRegression

    train, test = standardised(train, test)
    basis = torch.linalg.qr(train.T)[0]
    return torch.tensor(LogisticRegression().fit(train @ basis, labels).decision_function(test @ basis))


def nearest_mean(train, labels, test):
    train, test = standardised(train, test)
    return test @ normalize(one_hot(labels).float().T @ train).T


def draws(labels, count, shots=10):
    """Yield which photos to fit."""
    random = torch.Generator().manual_seed(0)
    shots = min(shots, int(0.8 * labels.bincount().min()))
    for _ in range(count):
        order = torch.randperm(len(labels), generator=random)
        chosen = torch.cat([order[labels[order] == label][:shots] for label in labels.unique()])
        yield torch.isin(torch.arange(len(labels)), chosen)


def accuracies(load, model=DINO, side=SIDE, blocks=DEFAULT, head=ridge, mirrored=False, count=40):
    """Return each set's accuracy in percent."""
    results = []
    for name in TEST_PHOTOS:
        views = [load(name, model, side, most=40, mirrored=view) for view in (False, True)[: 1 + mirrored]]
        rows = sum(tokens if model == RESNET else pooled(tokens, blocks) for tokens, _ in views)
        labels = views[0][1]
        right = [head(rows[f], labels[f], rows[~f]).argmax(1) == labels[~f] for f in draws(labels, count)]
        results.append(100 * torch.cat(right).float().mean().item())
    return results


ROWS = {
    "The default": {},
    "ResNet-50's last two stages, 224 px": {"model": RESNET, "side": 224},
    **{f"{side} px": {"side": side} for side in (98, 126, 182)},
    "126 px, without registers": {"side": 126, "model": PLAIN_DINO},
    "126 px, averaged with the mirror image": {"side": 126, "mirrored": True},
    "The last class token alone": {"blocks": {12: "class"}},
    "Class and mean tokens of blocks 6, 9 and 12": {"blocks": dict.fromkeys((6, 9, 12), "class mean")},
    "One stage": {"blocks": {11: "mean std", 12: "class"}},
    "Two stages": {"blocks": {8: "mean std", 11: "mean std", 12: "class"}},
    "Four stages": {"blocks": {2: "mean std"} | DEFAULT},
    "Ridge, tuned by leave-one-out": {"head": partial(ridge, alphas=(0.01, 0.03, 0.1, 0.3, 1, 3, 10))},
    "Logistic regression": {"head": logistic},
    "Nearest class mean": {"head": nearest_mean},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("store", type=Path, help="Where features are kept between runs.")
    args = parser.parse_args()
    header("Accuracy, %", *TEST_PHOTOS, "Mean")
    for title, settings in ROWS.items():
        results = accuracies(partial(features, args.sets, args.store), **settings)
        row(title, *(f"{result:.1f}" for result in [*results, sum(results) / len(results)]))
