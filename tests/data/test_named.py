"""torchvision's own readers, on small files in each set's real format."""

import errno
import gzip
import pickle
import re
import shutil
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from urllib.error import URLError

import numpy as np
import pytest
import scipy.io
from PIL import Image
from torchvision import datasets

from orthokit import InputError
from orthokit.data import natural_format, open_source, to_pixels

IMAGES = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
LABELS = np.array([3, 0, 9, 1], np.uint8)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    for kind in (datasets.MNIST, datasets.CIFAR10, datasets.SVHN):
        monkeypatch.setattr(kind, "download", lambda self: None)
    for module in (datasets.cifar, datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    (tmp_path / "datasets").mkdir()
    return tmp_path / "datasets"


def write_mnist(root, kind):
    (folder := root / kind / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 4, 32, 32) + IMAGES[..., 0].tobytes()
        )
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 4) + LABELS.tobytes())


def write_cifar(root, kind):
    (folder := root / kind.base_folder).mkdir()
    batch = {"data": IMAGES.transpose(0, 3, 1, 2).reshape(4, -1), "labels": LABELS.tolist()}
    for name, _ in kind.train_list + kind.test_list:
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: list("abcdefghij")}))


def write_svhn(root, _):
    arrays = {"X": IMAGES.transpose(1, 2, 3, 0), "y": np.where(LABELS == 0, 10, LABELS)[:, None]}
    for split in ("train", "test"):
        scipy.io.savemat(root / f"{split}_32x32.mat", arrays)


@pytest.mark.parametrize(
    ("name", "write", "kind", "first_class"),
    [
        ("mnist", write_mnist, "MNIST", "3"),
        ("fashion-mnist", write_mnist, "FashionMNIST", "Dress"),
        ("cifar10", write_cifar, datasets.CIFAR10, "d"),
        ("cifar100", write_cifar, datasets.CIFAR100, "d"),
        ("svhn", write_svhn, None, "3"),
    ],
)
def test_named_sets_are_read(root, name, write, kind, first_class):
    write(root, kind)
    source = open_source(name)
    test = source.parts["test"]
    pixels = to_pixels(test.images, natural_format(test.images))
    np.testing.assert_array_equal(pixels, IMAGES[..., : 1 if "mnist" in name else 3])
    assert test.labels.tolist() == LABELS.tolist()
    assert source.classes[test.labels[0]] == first_class
    assert source.mirrors == (first_class != "3")


def test_a_failed_download_is_explained(root):
    with pytest.raises(InputError, match="Could not download mnist"):
        open_source("mnist")


@pytest.mark.parametrize(
    ("error", "reported"),
    [
        (URLError("no route"), InputError),
        (RuntimeError("Error downloading train-images: no route"), InputError),
        (OSError(errno.ENOSPC, "No space left"), OSError),
        (RuntimeError("can't allocate memory"), RuntimeError),
    ],
)
def test_only_a_failed_download_is_called_one(root, monkeypatch, error, reported):
    monkeypatch.setattr(datasets.MNIST, "download", mock.Mock(side_effect=error))
    with pytest.raises(reported, match=re.escape(str(error))):
        open_source("mnist")


def test_one_of_several_readers_downloads(root, monkeypatch):
    downloads = []

    def download(self):
        if not self._check_exists():
            downloads.append(self)
            time.sleep(0.2)
            write_mnist(root, "MNIST")

    monkeypatch.setattr(datasets.MNIST, "download", download)
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(open_source, ["mnist"] * 3))) == 3
    assert len(downloads) == 1


def test_a_half_unpacked_mnist_is_unpacked_again(root, monkeypatch):
    write_mnist(root, "MNIST")
    file = root / "MNIST/raw/train-images-idx3-ubyte"
    whole = file.read_bytes()
    file.with_suffix(".gz").write_bytes(gzip.compress(whole))
    file.write_bytes(whole[:100])
    monkeypatch.setattr(
        datasets.MNIST, "download", lambda self: self._check_exists() or file.write_bytes(whole)
    )
    np.testing.assert_array_equal(open_source("mnist").parts["train"].images, IMAGES[..., 0])


@pytest.mark.parametrize("interrupted", [False, True])
def test_omniglot_is_whole_and_split_by_writer(root, monkeypatch, interrupted):
    monkeypatch.setattr(datasets.Omniglot, "_check_integrity", lambda self: True)
    for half, alphabet in (("background", "Greek"), ("evaluation", "Tibetan")):
        (folder := root / "omniglot-py" / f"images_{half}" / alphabet / "character01").mkdir(parents=True)
        for writer in (1, 15, 16):
            Image.new("1", (105, 105)).save(folder / f"0394_{writer:02}.png")
        shutil.make_archive(folder.parents[1], "zip", folder.parents[2], f"images_{half}")
    if interrupted:
        shutil.rmtree(root / "omniglot-py/images_background/Greek")
        (folder / "0394_16.png").write_bytes(b"")
    source = open_source("omniglot")
    assert all(file.stat().st_size for file in source.parts["test"].images)
    assert source.classes == ["Greek/character01", "Tibetan/character01"]
    assert [source.parts[split].labels.tolist() for split in ("train", "test")] == [[0, 0, 1, 1], [0, 1]]
