import os
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from orthokit.data import PixelFormat, decode_splits, open_source, to_pixels, whole_split
from orthokit.data.images import _hashes, _pixels, _store

FORM = PixelFormat(8, 8, 1)


@pytest.fixture
def folder(tmp_path, monkeypatch, write_folder):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(_store, "_CACHE_FROM", 100)
    return write_folder(tmp_path / "images", {"a": 0, "b": 1})


def decoded(data):
    """Check the cache against the files, and return how many it had to decode."""
    source = open_source(data)
    with mock.patch.object(_pixels, "as_seen", side_effect=_pixels.as_seen) as decode:
        split = whole_split(source, "train", FORM)
    assert torch.equal(split.pixels(), to_pixels(source.parts["train"].images, FORM))
    assert torch.equal(split.fingerprints, _hashes.fingerprints(split.pixels()))
    return len(decode.call_args_list)


def test_only_new_and_changed_files_are_decoded_again(folder):
    assert [decoded(folder), decoded(folder)] == [24, 0]
    target, dates = folder / "a/0.png", (folder / "a/0.png").stat()
    shutil.copy(folder / "b/0.png", target)
    os.utime(target, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    shutil.copy(folder / "b/1.png", folder / "a/new.png")
    (folder / "b/5.png").unlink()
    assert [decoded(folder), decoded(folder)] == [2, 0]


@pytest.mark.parametrize(("kind", "again"), [("pixels", 2), ("index", 4)])
def test_a_cache_that_was_cut_short_is_completed(folder, kind, again):
    decoded(folder)
    (file,) = folder.parent.glob(f"home/orthokit/*.{kind}")
    os.truncate(file, file.stat().st_size - 100)
    assert decoded(folder) == again


@pytest.mark.parametrize(
    ("kind", "start", "length", "again"), [("pixels", 70, 100, 2), ("index", 64, 96, 3), ("index", 40, 8, 1)]
)
def test_a_stretch_of_zeros_is_decoded_again_once(folder, kind, start, length, again):
    decoded(folder)
    (file,) = folder.parent.glob(f"home/orthokit/*.{kind}")
    with file.open("r+b") as damaged:
        damaged.seek(start)
        damaged.write(bytes(length))
    assert [decoded(folder), decoded(folder)] == [again, 0]


def test_tables_and_folders_that_list_the_same_images_share_one_entry(folder):
    rows = [f"images/{name}/{number}.png,{number % 2}" for name in "ba" for number in range(12)]
    for name, some in {"some": rows[:16], "all": rows, "few": rows[:4]}.items():
        (folder.parent / f"{name}.csv").write_text("\n".join(["path,label", *some]))
    sources = ["some.csv", "images", "all.csv", "few.csv"]
    assert [decoded(folder.parent / name) for name in sources] == [16, 8, 0, 0]
    assert len(list(folder.parent.glob("home/orthokit/*.pixels"))) == 1


def test_the_cache_changes_no_split(folder, monkeypatch):
    digests = [decode_splits(open_source(folder), FORM).digest() for _ in range(2)]
    monkeypatch.setattr(_store, "_CACHE_FROM", 2**30)
    assert digests == [decode_splits(open_source(folder), FORM).digest()] * 2


def test_the_cache_is_private_and_does_not_grow_without_end(folder):
    decoded(folder)
    cache = folder.parent / "home/orthokit"
    (idle := cache / "idle.pixels").touch()
    os.utime(idle, (0, 0))
    for _ in range(3):
        for file in folder.glob("*/*"):
            file.write_bytes(file.read_bytes() + b"\0")
        decoded(folder)
    assert [file.stat().st_size for file in cache.glob("*.pixels")] == [24 * 64]
    assert cache.stat().st_mode & 0o077 == 0


def test_large_arrays_are_converted_through_a_file(folder, monkeypatch):
    monkeypatch.setattr(_pixels, "_CHUNK_ENTRIES", 200)
    images = np.random.default_rng(0).random((20, 8, 8))
    split = whole_split(open_source((images, np.arange(20) % 2)), "train", PixelFormat(8, 8, 1, 1.0))
    np.testing.assert_allclose(split.pixels()[..., 0], 255 * images, rtol=1e-6)
    assert not list(folder.parent.glob("home/orthokit/*"))
