import numpy as np
import pytest
import torch
from sklearn.covariance import EmpiricalCovariance
from torch.nn.functional import interpolate, normalize
from torch.testing import assert_close

from orthokit._core.errors import InputError
from orthokit.features import (
    UnknownDetector,
    _unknown,
    fit_unknown_detector,
    frame_statistics,
    lower_confidence,
)

CENTRES = torch.randn(5, 200, generator=torch.Generator().manual_seed(0))


def sample(each, classes=4, noise=0.5):
    """Features, labels and ordinary frames of the first classes."""
    labels = torch.arange(classes).repeat(each)
    return CENTRES[labels] + noise * torch.randn(len(labels), 200), labels, torch.ones(len(labels), 3)


def flagged(detector, features):
    return detector(features, torch.ones(len(features), 3)).float().mean().item()


def test_novelty_is_scikit_learns_mahalanobis_distance():
    features, labels, frames = sample(15)
    detector, new = fit_unknown_detector(features, labels, frames), sample(4, 5)[0]
    unit = normalize(features).double().numpy()
    means = np.stack([unit[labels == label].mean(0) for label in range(4)])
    covariance = EmpiricalCovariance(store_precision=False).fit(unit - means[labels])
    floor = _unknown._SHRINKAGE * covariance.covariance_.trace() / 200
    covariance.covariance_ += floor * np.eye(200)
    distances = np.stack([covariance.mahalanobis(normalize(new).numpy() - mean) for mean in means], 1)
    expected = (floor * torch.from_numpy(distances).float() / detector.radii).amin(1)
    assert_close(detector.novelty(new), expected, atol=0, rtol=2e-3)


@pytest.mark.parametrize("each", [5, 10, 150])
def test_few_known_images_are_flagged_and_another_class_is(each):
    detectors = [fit_unknown_detector(*sample(each)) for _ in range(5)]
    assert np.mean([flagged(detector, sample(200)[0]) for detector in detectors]) < 0.04
    assert min(flagged(detector, sample(50, 5)[0][4::5]) for detector in detectors) == 1


def test_copies_do_not_tighten_the_threshold():
    features, labels, frames = (column.repeat_interleave(5, 0) for column in sample(10))
    groups, new = torch.arange(40).repeat_interleave(5), sample(200)[0]
    assert flagged(fit_unknown_detector(features, labels, frames), new) > 0.5
    assert flagged(fit_unknown_detector(features, labels, frames, groups), new) < 0.05


@pytest.mark.parametrize("each", [3, 100])
def test_validation_images_set_the_threshold_of_a_network_that_has_drawn_its_own_together(each):
    tight, new = sample(50, noise=0.2), sample(200)[0]
    assert flagged(fit_unknown_detector(*tight), new) > 0.5
    assert flagged(fit_unknown_detector(*tight, validation=sample(each)[0]), new) < 0.1


def test_with_nothing_to_hold_out_only_frames_are_flagged():
    detector = fit_unknown_detector(*sample(1), classes=6)
    assert flagged(detector, torch.randn(50, 200)) == 0
    assert detector(CENTRES[:1], torch.zeros(1, 3)).item()


def test_a_detector_has_one_size_and_survives_storing():
    for each in 2, 150:
        detector, blank = fit_unknown_detector(*sample(each)), UnknownDetector(200, 4)
        assert flagged(blank, CENTRES) == 0
        blank.load_state_dict(detector.state_dict())
        assert all(tensor.isfinite().all() for tensor in blank.buffers())
        assert torch.equal(blank.novelty(CENTRES), detector.novelty(CENTRES))


def test_features_that_are_not_finite_are_refused():
    features, labels, frames = sample(3)
    with pytest.raises(InputError, match="NaN"):
        fit_unknown_detector(features.log(), labels, frames)


def test_frame_statistics_are_numpys():
    pixels = torch.rand(1, 300, 300, 3).cumsum(1).diff(dim=1, n=2)
    values = pixels[0].double().numpy()
    neighbours = [(values[1:], values[:-1]), (values[:, 1:], values[:, :-1])]
    correlation = np.mean([np.corrcoef(one.ravel(), other.ravel())[0, 1] for one, other in neighbours])
    expected = [values.var((0, 1)).mean() ** 0.5, values.var(2).mean() ** 0.5, 1 - correlation]
    assert frame_statistics(pixels)[0].tolist() == pytest.approx(expected, rel=0.01)


def test_blank_frames_and_noise_are_flagged_unless_the_training_images_are_like_them():
    smooth = interpolate(torch.rand(80, 3, 4, 4), 32, mode="bilinear").movedim(1, 3)
    failed = {"blank": torch.rand(40, 1, 1, 3).expand(-1, 32, 32, -1), "noise": torch.rand(40, 32, 32, 3)}
    features, labels, _ = sample(10)
    detector = fit_unknown_detector(features, labels, frame_statistics(smooth[:40]))
    assert not detector(features, frame_statistics(smooth[40:])).any()
    for frames in map(frame_statistics, failed.values()):
        assert detector(features, frames).all()
        assert not fit_unknown_detector(features, labels, frames)(features, frames).any()


def test_a_lowered_confidence_keeps_the_order_and_the_sum():
    probabilities, unknown = (5 * torch.randn(20, 6)).softmax(1), torch.arange(20) < 10
    lowered = lower_confidence(probabilities, unknown)
    assert torch.equal(lowered[10:], probabilities[10:])
    assert torch.equal(lowered.argmax(1), probabilities.argmax(1))
    assert_close(lowered.sum(1), torch.ones(20))
    assert lowered[:10].max() < 1 / 6 + 0.05
