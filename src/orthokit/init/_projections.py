"""The support network's inputs: for each step, one sample of each class, projected."""

import warnings
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from orthokit._core.errors import InputError
from orthokit._core.hardware import float64_device
from orthokit.analysis import principal_components, tsne
from orthokit.init._sample import Sample

Projection = Literal["tsne", "pca", "umap", "one-hot", "noise"]

# Pairs of points that are embedded together. This many stay in a CPU's cache.
_PAIRS = 2**18


def project(sample: Sample, steps: int, projection: Projection, perplexity: float) -> Iterator[Tensor]:
    """Yield ``steps`` tensors of ``(classes, 2)`` points, or the identity matrix for ``one-hot``."""
    counts = sample.labels.bincount()
    classes = len(counts)
    if projection == "one-hot":
        yield from torch.eye(classes).expand(steps, -1, -1)
        return
    if projection == "noise":  # A control: it says nothing of the data.
        yield from torch.randn(steps, classes, 2)
        return
    by_class = sample.labels.argsort(stable=True)
    picks = by_class[counts.cumsum(0) - counts + (torch.rand(steps, classes) * counts).long()]
    for chunk in picks.split(max(1, _PAIRS // classes**2)):
        distances = torch.stack([_squared_distances(sample.inputs(rows)) for rows in chunk])
        if projection == "pca" or classes == 2:  # Two points have one arrangement, at any scale.
            yield from principal_components(distances)[..., :2]
        elif projection == "tsne":
            # A point cannot have more effective neighbours than there are other points.
            yield from tsne(distances, min(perplexity, classes - 1))
        else:
            yield from map(_umap, principal_components(distances))


def _squared_distances(inputs: Tensor) -> Tensor:
    flat = inputs.flatten(1).float()
    flat = flat - flat.mean(0)
    gram = flat @ flat.T
    distances = (gram.diagonal() + gram.diagonal()[:, None] - 2 * gram).clamp_min_(0)
    return distances.to(float64_device(distances.device))  # MPS also lacks an eigensolver.


def _umap(points: Tensor) -> Tensor:
    threads = torch.get_num_threads()
    try:
        import umap
    except ImportError as error:
        raise InputError(
            'projection="umap" needs the umap-learn package. Install it, or use tsne.'
        ) from error
    seed = int(torch.randint(2**31, ()))
    model = umap.UMAP(min(15, len(points) - 1), init="random", random_state=seed, n_jobs=1)
    try:
        with warnings.catch_warnings():  # UMAP 0.6 would announce its next default layout at every step.
            warnings.filterwarnings("ignore", "compatibility_layout", FutureWarning)
            return torch.from_numpy(model.fit_transform(points.cpu().numpy()))
    finally:
        torch.set_num_threads(threads)  # Numba starts by setting OpenMP's count, which is torch's too.
