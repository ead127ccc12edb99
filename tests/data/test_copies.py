import dataclasses
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from safetensors.torch import load, save

from orthokit import InputError
from orthokit.data import (
    Part,
    PixelFormat,
    Seen,
    Source,
    check_not_signals,
    decode_splits,
    fingerprints,
    merge_seen,
    open_source,
    pixel_chunks,
    to_pixels,
)

FORM = PixelFormat(16, 16, 3)


def pictures(count, seed=0, side=16):
    coarse = np.random.default_rng(seed).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(one).resize((side, side), Image.Resampling.BILINEAR) for one in coarse])


def resaved(image, random):
    image.save(buffer := io.BytesIO(), "JPEG", quality=int(random.integers(70, 96)))
    return Image.open(buffer)


def turned(image, random):
    return ImageEnhance.Brightness(image.rotate(random.uniform(-5, 5))).enhance(random.uniform(0.9, 1.1))


def rescaled(image, random):
    return image.resize((int(random.integers(11, 40)),) * 2).resize(image.size)


def mirrored(image, random):
    return resaved(ImageOps.mirror(image) if random.random() < 0.5 else image, random)


def varied(images, change, seed=0):
    random = np.random.default_rng(seed)
    return np.stack([change(Image.fromarray(image), random) for image in images])


def part(images, labels=None, groups=None):
    return Part(images, np.arange(len(images)) % 2 if labels is None else labels, groups)


def split(form=FORM, classes=("a", "b"), **parts):
    return decode_splits(Source("data", list(classes), parts), form)


def sides(data):
    """Return 0, 1 or 2 for each image of an array, in its order."""
    splits = data.train, data.val, data.test
    numbers = np.repeat([0, 1, 2], [len(one) for one in splits])
    return numbers[np.concatenate([one.origins for one in splits]).argsort()]


def matches(tensors, images, form=FORM):
    seen = Seen(load(save(tensors)), form)
    return torch.cat([seen.matches(chunk) for chunk in pixel_chunks(images, form)])


def written(images, folder, names):
    for image, name in zip(images, names, strict=True):
        Image.fromarray(image).save(folder / name)
    return [folder / name for name in names]


@pytest.mark.parametrize("side", [40, 13])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_has_one_identity_in_every_type_and_container(tmp_path, side, channels):
    grey = pictures(6, side=40)[..., 0]
    files = written(grey, tmp_path, [f"{number}.png" for number in range(6)])
    form = PixelFormat(side, side, channels)
    fractions = dataclasses.replace(form, white=1.0)
    forms = [
        (files, form),
        (grey.astype(np.int64), form),
        (grey / 255, fractions),
        (np.float16(grey / 255), fractions),
        (np.float32(grey[:, None].repeat(3, 1)), form),
    ]
    expected = fingerprints(to_pixels(grey, PixelFormat(side, side, 1)))
    assert len(expected.unique()) == 6
    for images, own in forms:
        assert fingerprints(to_pixels(images, own)).equal(expected)


def test_floats_that_differ_by_less_than_a_level_are_different_images():
    assert len(fingerprints(torch.rand(20, 8, 8, 1) / 1000).unique()) == 20


@pytest.mark.parametrize("change", [resaved, turned, rescaled, mirrored])
def test_near_copies_stay_on_one_side_whatever_their_labels(change):
    images = varied(pictures(100).repeat(3, 0), change)
    data = split(train=part(images))
    assert (np.ptp(sides(data).reshape(100, 3), axis=1) == 0).all()
    assert (len(data.test), len(data.val)) == pytest.approx((60, 24), abs=3)
    assert not any(mask.any() for mask in data.overlaps.values())


@pytest.mark.parametrize(("side", "most"), [(8, 0), (16, 0.02)])
def test_handwritten_digits_are_not_taken_for_copies(digits, side, most):
    images, labels = (column.numpy() for column in digits)
    data = split(PixelFormat(side, side, 1, 1.0), "0123456789", train=part(images, labels))
    numbers = np.concatenate([one.identities.pictures for one in (data.train, data.val, data.test)])
    assert (np.bincount(numbers)[numbers] > 1).mean() <= most
    assert data.test.labels.bincount().tolist() == np.floor(np.bincount(labels) * 0.2 + 0.5).tolist()


def test_a_class_of_two_pairs_still_gives_one_to_the_test():
    assert split(train=part(pictures(4).repeat(2, 0), np.repeat([0, 1], 4))).test.labels.tolist() == [
        0,
        0,
        1,
        1,
    ]


def test_the_same_shape_in_another_colour_is_another_picture():
    shapes = np.zeros((40, 16, 16, 3), np.uint8)
    shapes[:20, ..., 0] = shapes[20:, ..., 1] = pictures(20)[..., 0]
    assert split(train=part(shapes[:20]), test=part(shapes[20:])).unseen().all()


def test_neither_a_slow_fade_nor_a_fixed_camera_swallows_a_set():
    one, other = pictures(2).astype(float)
    fade = np.uint8([one + (other - one) * step for step in np.linspace(0, 1, 200)])
    scenes = np.uint8(
        0.9 * np.array([one, other] * 100) + np.random.default_rng(0).random((200, 16, 16, 3)) * 9
    )
    for images in (fade, scenes):
        assert len(split(train=part(images)).test) == pytest.approx(40, abs=4)
    assert split(train=part(scenes[:150]), test=part(scenes[150:])).unseen().all()


def test_roboflows_names_join_copies_that_look_different(tmp_path):
    images = np.stack([np.rot90(image, turn) for image in pictures(30) for turn in range(3)])
    names = [f"img{number // 3}_jpg.rf.{number:032x}.png" for number in range(90)]
    data = split(train=part(written(images, tmp_path, names)))
    stems = [
        {path.name.partition(".")[0] for path in one.origins} for one in (data.train, data.val, data.test)
    ]
    assert sum(map(len, stems)) == 30


def test_across_given_splits_a_name_needs_some_likeness(tmp_path):
    images = pictures(40)
    tilted = varied(images[:10], lambda image, _: image.rotate(20))
    later = np.concatenate([tilted, pictures(10, seed=1)])
    train, test = (
        written(some, tmp_path, [f"{number}_jpg.rf.{mark * 32}.png" for number in range(len(some))])
        for some, mark in ((images, "a"), (later, "b"))
    )
    assert split(train=part(train), test=part(test)).unseen().tolist() == [False] * 10 + [True] * 10


def test_a_group_stays_whole_though_each_has_the_same_blank_frame():
    images, groups = pictures(200), np.arange(200) // 10
    images[::10] = 0
    data = split(train=part(images, groups=groups.astype(str)))
    assert (np.ptp(sides(data).reshape(20, 10), axis=1) == 0).all()
    assert len(data.test) == 40
    leaks = data.test.origins[data.overlaps["test", "train"].numpy()]
    assert leaks.tolist() == [row for row in data.test.origins if row % 10 == 0]


def test_a_tables_group_column_keeps_its_rows_together(tmp_path):
    written(pictures(100), tmp_path, [f"{number}.png" for number in range(100)])
    rows = [f"{number}.png,{'ab'[number % 2]},p{number // 4}" for number in range(100)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    data = decode_splits(open_source(tmp_path / "labels.csv"), FORM)
    patients = [{int(path.stem) // 4 for path in one.origins} for one in (data.train, data.val, data.test)]
    assert [len(some) for some in patients] == [18, 2, 5]


def test_a_copy_ties_two_groups_together():
    images, groups = pictures(200), np.arange(200) // 2
    images[2::4] = varied(images[::4], resaved)
    data = split(train=part(images, groups=groups.astype(str)))
    assert (np.ptp(sides(data).reshape(50, 4), axis=1) == 0).all()


def test_too_few_groups_are_explained():
    with pytest.raises(InputError, match="a group, as one, it has 1"):
        split(train=part(pictures(20), groups=np.full(20, "ward")))


def test_overlaps_of_given_splits_are_marked_for_every_pair():
    images = pictures(100)
    val = np.concatenate([images[60:70], varied(images[:2], turned)])
    test = np.concatenate([images[80:90], images[5:6], varied(images[60:63], resaved)])
    groups = np.array(["x"] + [""] * 59)
    data = split(train=part(images[:60], groups=groups), val=part(val), test=part(test, groups=groups[:14]))
    assert {pair: mask.nonzero()[:, 0].tolist() for pair, mask in data.overlaps.items()} == {
        ("test", "train"): [0, 10],
        ("test", "val"): [11, 12, 13],
        ("val", "train"): [10, 11],
    }
    assert data.unseen().nonzero()[:, 0].tolist() == list(range(1, 10))
    assert matches(data.seen(), test).equal(~data.unseen())


def test_the_record_knows_copies_in_later_data_and_nothing_else():
    images = pictures(300)
    data = split(train=part(images))
    learnt, tensors = torch.tensor(sides(data) < 2), data.seen()
    for later in (np.float32(images), *(varied(images, change) for change in (resaved, turned, mirrored))):
        assert matches(tensors, later).equal(learnt)
    assert not matches(tensors, pictures(300, seed=1)).any()
    assert sum(tensor.nbytes for tensor in tensors.values()) <= 48 * len(images)


def test_merged_records_know_the_images_of_both_runs():
    images = pictures(90)
    first = split(train=part(images[:30]), test=part(images[60:]))
    second = split(train=part(images[30:60]), test=part(varied(images[:30], resaved)))
    merged = merge_seen(first.seen(), second.seen())
    assert matches(merged, varied(images, resaved)).tolist() == [True] * 60 + [False] * 30


def test_one_more_image_moves_few_others():
    images = pictures(210)
    before = sides(split(train=part(images[:200])))
    for count in range(201, 211):
        after = sides(split(train=part(images[:count])))
        assert (after[:-1] != before).sum() <= 2
        before = after


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_the_cut_depends_on_neither_order_nor_size(tmp_path, suffix):
    files = written(pictures(40, side=150), tmp_path, [f"{number}.{suffix}" for number in range(40)])
    labels = np.arange(40) % 2
    one = split(train=part(files, labels))
    other = split(PixelFormat(90, 70, 1), train=part(files[::-1], labels[::-1]))
    assert (set(one.test.origins), set(one.val.origins)) == (set(other.test.origins), set(other.val.origins))
    if suffix == "png":
        arrays = split(train=part(pictures(40, side=150)))
        assert [files[row] for row in arrays.test.origins] == one.test.origins.tolist()


def test_folds_are_stratified_and_keep_copies_together():
    images = varied(pictures(75).repeat(2, 0), resaved)
    data = split(train=part(images, np.repeat([0, 1], [100, 50])))
    folds = data.folds(5)
    pool = sorted([*data.train.origins, *data.val.origins])
    assert sorted(np.concatenate([held.origins for _, held in folds])) == pool
    for train, held in folds:
        assert held.labels.bincount().tolist() == [16, 8]
        assert sorted([*train.origins, *held.origins]) == pool
        assert not set(train.origins // 2) & set(held.origins // 2)
        assert held.pixels().equal(torch.tensor(images[held.origins]))
    with pytest.raises(InputError, match="61 folds of 60"):
        data.folds(61)


def test_a_change_in_the_data_is_named():
    images, labels = pictures(61), np.arange(40) % 2
    train, test = part(images[:40]), part(images[40:60])
    before = split(train=train, test=test).digests()
    cases = [
        ([], split(train=part(np.float32(images[:40])), test=test).changes(before)),
        ([], split(train=train, test=test).changes(before)),
        (["the class names"], split(classes="ac", train=train, test=test).changes(before)),
        (["the labels"], split(train=part(images[:40], np.sort(labels)), test=test).changes(before)),
        (["the labels"], split(train=train, test=part(test.images, 1 - test.labels)).changes(before)),
        (["the test images"], split(train=train, test=part(images[40:])).changes(before)),
        (
            ["the order of the images"],
            split(train=part(images[39::-1], 1 - labels), test=test).changes(before),
        ),
    ]
    assert [found for _, found in cases] == [expected for expected, _ in cases]


@pytest.mark.parametrize("shape", [(12, 1000), (1, 96), (128, 9), (1, 64, 1), (64, 3000)])
def test_signals_are_not_images(shape):
    with pytest.raises(InputError, match=r"examples/signals\.py"):
        check_not_signals(open_source((np.zeros((4, *shape)), [0, 1, 0, 1])))


@pytest.mark.parametrize("shape", [(8, 8), (32, 280), (40, 1000), (3, 4, 4)])
def test_small_images_lines_of_text_and_spectrograms_are(shape):
    assert check_not_signals(open_source((np.zeros((4, *shape)), [0, 1, 0, 1]))) is None
