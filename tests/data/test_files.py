import numpy as np
import pytest
import torch
from PIL import Image

from orthokit import InputError
from orthokit.data import PixelFormat, decode_splits, natural_format, open_source, to_pixels

GREY = PixelFormat(8, 8, 1)
PICTURE = np.uint8(np.add.outer(np.arange(6) * 40, np.arange(4) * 10))


def test_classes_are_matched_across_splits_by_name(tmp_path, write_folder):
    write_folder(tmp_path / "Train", {"cat": 0, "dog": 1})
    write_folder(tmp_path / "valid", {"dog": 1}, count=3)
    data = decode_splits(open_source(tmp_path), GREY)
    assert data.classes == ["cat", "dog"]
    assert data.val.labels.tolist() == [1, 1, 1]
    assert [data.train.labels.bincount().tolist(), data.test.labels.bincount().tolist()] == [[10, 10], [2, 2]]


def test_a_class_may_be_called_train(tmp_path, write_folder):
    assert open_source(write_folder(tmp_path, {"bus": 0, "train": 1})).classes == ["bus", "train"]


def test_litter_is_skipped_and_every_image_type_is_read(tmp_path, write_folder):
    write_folder(
        tmp_path, {"a": 0, "b": 1, ".ipynb_checkpoints": 2, "__MACOSX/a": 3, "a/.thumbnails": 4}, count=1
    )
    for name in ("a/._0.png", "a/Thumbs.db", "b/.DS_Store", "notes.txt"):
        (tmp_path / name).write_bytes(b"litter")
    (tmp_path / "b/deeper").mkdir()
    (tmp_path / "b/deeper/loop").symlink_to(tmp_path / "b")
    for name in ("x.JPG", "y.webp", "deeper/z.tif"):
        Image.new("RGB", (9, 5), "red").save(tmp_path / "b" / name)
    source = open_source(tmp_path)
    assert source.classes == ["a", "b"]
    assert source.skipped == [tmp_path / "notes.txt"]
    assert source.parts["train"].labels.tolist() == [0, 1, 1, 1, 1]
    assert natural_format(source.parts["train"].images) == PixelFormat(5, 9, 3)


@pytest.mark.parametrize(
    "form", ["rotated", "rotated.tif", "16-bit", "transparent", "palette", "colour", "cmyk.tif"]
)
def test_an_image_is_read_as_a_viewer_shows_it(tmp_path, form):
    path, exif = tmp_path / (form if "." in form else f"{form}.png"), Image.Exif()
    exif[0x0112] = 6 if "rotated" in form else 1
    {
        "rotated": Image.fromarray(np.rot90(PICTURE)),
        "rotated.tif": Image.fromarray(np.rot90(PICTURE)),
        "16-bit": Image.fromarray(
            np.uint16(np.random.default_rng(0).integers(128, size=(6, 4)) + 257.0 * PICTURE)
        ),
        "transparent": Image.fromarray(np.dstack([np.zeros((6, 4, 3), np.uint8), 255 - PICTURE])),
        "palette": Image.fromarray(PICTURE).convert("P"),
        "colour": Image.fromarray(PICTURE).convert("RGB"),
        "cmyk.tif": Image.fromarray(PICTURE).convert("CMYK"),
    }[form].save(path, exif=exif)
    found = natural_format([path])
    assert (found.height, found.width) == (6, 4)
    assert to_pixels([path], PixelFormat(6, 4, 1))[0, ..., 0].tolist() == PICTURE.tolist()


def test_every_bad_file_is_named(tmp_path, write_folder):
    write_folder(tmp_path / "train", {"a": 0, "b": 1})
    write_folder(tmp_path / "test", {"a": 0})
    half = tmp_path / "train/a/half.jpg"
    Image.effect_noise((64, 64), 50).save(half)
    half.write_bytes(half.read_bytes()[:1000])
    (tmp_path / "test/a/empty.png").touch()
    with pytest.raises(InputError, match=r"(?s)(?=.*half\.jpg)(?=.*empty\.png)"):
        decode_splits(open_source(tmp_path), GREY)


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x[..., None], lambda x: x[:, None], lambda x: x / 255, np.float32, np.int64],
)
@pytest.mark.parametrize("text_labels", [False, True])
def test_arrays_in_any_layout_give_the_same_data(tmp_path, convert, text_labels):
    images, labels = (
        np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8),
        np.arange(20) % 2,
    )
    names = np.array(["a", "b"])
    extra = {"y_train": names[labels]} if text_labels else {"y_train": labels[:, None], "classes": names}
    np.savez(tmp_path / "data.npz", x_train=convert(images), **extra)
    source = open_source(tmp_path / "data.npz")
    part = source.parts["train"]
    assert (source.classes, part.labels.tolist()) == (["a", "b"], labels.tolist())
    np.testing.assert_allclose(to_pixels(part.images, natural_format(part.images))[..., 0], images, atol=1e-4)


def test_arrays_on_another_scale_than_the_models_are_refused():
    assert to_pixels(np.full((1, 8, 8), 0.5), GREY).unique().tolist() == [127.5]  # As ToTensor gives them.
    with pytest.raises(InputError, match="white at 255"):
        to_pixels(np.full((1, 8, 8), -0.5), GREY)
    with pytest.raises(InputError, match="white at 1"):
        to_pixels(np.full((1, 8, 8), 200.0), PixelFormat(8, 8, 1, white=1.0))
    standardised = natural_format(np.linspace(-2, 2, 64).reshape(1, 8, 8))
    with pytest.raises(InputError, match="cannot be matched"):
        to_pixels(np.zeros((1, 8, 8), np.uint8), standardised)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros(3)}, "no array x_train"),
        ({"x_train": np.zeros((3, 64)), "y_train": np.zeros(3)}, "shape"),
        ({"x_train": np.zeros((3, 8, 8)), "y_train": np.zeros(4)}, "one label each"),
        ({"x_train": np.full((3, 8, 8), np.nan), "y_train": np.zeros(3)}, "NaN"),
        ({"x_train": np.zeros((3, 8, 8)), "y_train": np.arange(3) / 2}, "whole numbers"),
        ({"x_train": np.zeros((3, 8, 8)), "y_train": np.array([0, 1, None])}, "Cannot read"),
        (
            {"x_train": np.zeros((3, 8, 8)), "y_train": np.arange(3), "classes": np.array(["a"])},
            "labels from",
        ),
    ],
)
def test_a_bad_archive_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        natural_format(open_source(tmp_path / "data.npz").parts["train"].images)


def test_the_cut_is_stratified_disjoint_and_spares_small_classes(tmp_path):
    labels = np.repeat([0, 1, 2], [100, 50, 1])
    np.savez(tmp_path / "data.npz", x_train=np.uint8(np.arange(151))[:, None, None], y_train=labels)
    data = decode_splits(open_source(tmp_path / "data.npz"), PixelFormat(1, 1, 1))
    splits = (data.train, data.val, data.test)
    assert [split.labels.bincount().tolist() for split in splits] == [[72, 36, 1], [8, 4], [20, 10]]
    assert torch.cat([split.pixels().flatten() for split in splits]).sort().values.tolist() == list(
        range(151)
    )
