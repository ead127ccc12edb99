"""What version 0.2.0 stored refers to its pixels and its cut. The pinned values come from that release."""

import dataclasses
import hashlib

import numpy as np
import pytest
import torch
from PIL import Image

from orthokit.data import Part, Seen, Source, decode_splits, natural_format, pixel_chunks

PINNED = {
    "bytes": ["e9e1bfcf9b15", "8431230192f9", "5f09ab735477"],
    "floats": ["7f3ebcbf41fe", "bec88eec1800", "9ad70bf8ecb3"],
    "grey": ["a8c830bf3386", "f54f1df9c266", "15680d6cbb03"],
    "jpg": ["53d285ef0a59", "a77dd88d8c16", "00a35179129f"],
    "png": ["0f76cf9716a6", "7f24afcb0735", "f7f125e32f6d"],
    "tif": ["6238aecc8854", "4c9890cc5177", "fe6525eb39b4"],
}


def source_of(kind, folder):
    """Return 40 images, some of them twice, of the kinds whose reading has changed."""
    pixels = np.random.RandomState(0).randint(256, size=(40, 20, 20, 3)).astype(np.uint8)
    pixels[30:] = pixels[:10]
    images = {"bytes": pixels, "floats": pixels / 255, "grey": pixels[..., :1].repeat(3, 3)}.get(kind)
    if images is None:
        images = [folder / f"{number:02}.{kind}" for number in range(40)]
        for path, image in zip(images, pixels, strict=True):
            pages = Image.fromarray(image).split()
            if kind == "jpg":
                Image.fromarray(image).resize((68, 68)).save(path)
            elif kind == "png":
                Image.fromarray(image[..., 0].astype(np.uint16) * 16).save(path)
            else:
                pages[0].save(path, save_all=True, append_images=pages[1:])
    return Source(kind, ["a", "b"], {"train": Part(images, np.arange(40) % 2)})


def format_of(source, natural):
    files = isinstance(source.parts["train"].images, list)
    return dataclasses.replace(natural, height=8, width=8) if files else natural


def summary(data):
    learnt = torch.cat([data.train.fingerprints, data.val.fingerprints]).numpy()
    half = dataclasses.replace(data, train=data.train.share(0.5))
    return [digest[:12] for digest in (data.digest(), hashlib.sha256(learnt).hexdigest(), half.digest())]


@pytest.mark.parametrize("kind", PINNED)
def test_the_pixels_splits_and_digests_are_those_of_the_release(kind, tmp_path):
    source = source_of(kind, tmp_path)
    form = format_of(source, natural_format(source.parts["train"].images, legacy=True))
    assert summary(decode_splits(source, form, legacy=True)) == PINNED[kind]


@pytest.mark.parametrize("kind", PINNED)
def test_its_record_of_images_still_matches(kind, tmp_path):
    source = source_of(kind, tmp_path)
    images = source.parts["train"].images
    form = format_of(source, natural_format(images, legacy=True))
    data = decode_splits(source, form, legacy=True)
    seen = Seen({"fingerprints": torch.cat([data.train.fingerprints, data.val.fingerprints])}, form)
    others = {"bytes": np.float32, "floats": lambda x: np.uint8(x * 255 + 0.5)}.get(kind, lambda x: x)
    for given in (images, others(images)):
        (chunk,) = pixel_chunks(given, form)
        assert (~seen.matches(chunk)).sum() == len(data.test)
