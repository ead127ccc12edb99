import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orthokit._core.errors import InputError
from orthokit.features import FeatureBank, fit_linear_head, fit_unknown_detector

FEATURES = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
images = st.lists(st.tuples(st.integers(0, 20), st.sampled_from("abcd")), min_size=1, max_size=12)


def bank(rows):
    """From ``(key, class)`` pairs."""
    classes, keys = sorted({name for _, name in rows}), torch.tensor([key for key, _ in rows])
    labels = torch.tensor([classes.index(name) for _, name in rows])
    return FeatureBank(classes, keys, labels, keys // 2, FEATURES[keys], FEATURES[keys, :3].abs())


def contents(bank):
    assert torch.equal(bank.features, FEATURES[bank.keys])
    assert bank.labels.unique().tolist() == list(range(len(bank.classes)))
    return [(key, bank.classes[label]) for key, label in zip(bank.keys.tolist(), bank.labels, strict=True)]


@given(parts=st.lists(images, min_size=1, max_size=4))
def test_banks_merge_as_dictionaries_do(parts):
    expected = sorted(dict(row for part in parts for row in part).items())
    merged = FeatureBank.merged(*map(bank, parts))
    assert contents(merged) == expected
    assert contents(FeatureBank(merged.classes, **merged.tensors())) == expected


def test_old_classes_keep_their_numbers():
    assert bank([(0, "b"), (1, "c")]).merged(bank([(2, "a"), (3, "c")])).classes == ["b", "c", "a"]


def test_ten_updates_fit_what_one_bank_does():
    rows = [(key, "abcde"[key % 5]) for key in torch.randperm(60).tolist()]
    updated, joint = bank(rows[:10]), bank(rows).merged()
    for start in range(10, 60, 5):
        updated = updated.merged(bank(rows[start : start + 5]))
    order, new = [updated.classes.index(name) for name in joint.classes], torch.randn(20, 8)
    heads = [fit_linear_head(one.features, one.labels, one.groups) for one in (updated, joint)]
    torch.testing.assert_close(heads[0].weight[order], heads[1].weight)
    assert heads[0].temperature == pytest.approx(heads[1].temperature, rel=1e-3)
    detectors = [fit_unknown_detector(b.features, b.labels, b.frames, b.groups) for b in (updated, joint)]
    torch.testing.assert_close(*(detector.novelty(new) for detector in detectors), atol=0, rtol=1e-3)


def test_a_bank_that_does_not_fit_together_is_refused():
    good = bank([(0, "a"), (1, "b")])
    with pytest.raises(InputError, match="equally long"):
        FeatureBank(good.classes, **good.tensors() | {"keys": torch.arange(3)})
    with pytest.raises(InputError, match="number its 1 classes"):
        FeatureBank(["a"], **good.tensors())
    with pytest.raises(InputError, match="different models"):
        good.merged(FeatureBank(good.classes, **good.tensors() | {"features": torch.zeros(2, 5)}))
