"""Data for a machine with no network: ``python benchmarks/gpu_data.py FOLDER [SET ...] [--jpeg]``.

Run it where there is one, and copy the folder. A set is a name, or NAME=PATH to read a copy that you have.
"""

import argparse
import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from orthokit.data import open_source

SETS = ("cifar10", "cifar100", "mnist")
IMAGES, SIDE = ("x_train", "x_test"), 32


def save(folder, name, path, jpeg):
    source, arrays = open_source(path), {}
    for split in ("train", "test"):
        arrays |= {f"x_{split}": source.parts[split].images, f"y_{split}": source.parts[split].labels}
    if jpeg := jpeg and arrays["x_train"].shape[1:] == (SIDE, SIDE, 3):
        arrays |= {key: to_sheet(np.asarray(arrays[key])) for key in IMAGES}
    file = folder / (f"{name}.jpeg.npz" if jpeg else f"{name}.npz")
    np.savez_compressed(file, classes=list(source.classes), **arrays)
    return file


def to_sheet(images):
    """Return the bytes of one JPEG of all the images. Its 8×8 blocks never span two of them."""
    across = math.gcd(len(images), 100)
    sheet = images.reshape(-1, across, SIDE, SIDE, 3).swapaxes(1, 2).reshape(-1, across * SIDE, 3)
    Image.fromarray(sheet).save(buffer := io.BytesIO(), "JPEG", quality=96, subsampling=0)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def from_sheet(encoded):
    sheet = np.asarray(Image.open(io.BytesIO(encoded.tobytes())))
    return sheet.reshape(len(sheet) // SIDE, SIDE, -1, SIDE, 3).swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3)


def locate(folder, name, work):
    """Return the path of a set's plain ``.npz`` file, or None. A packed one is unpacked into ``work``."""
    if (plain := folder / f"{name}.npz").exists():
        return plain
    if not (packed := folder / f"{name}.jpeg.npz").exists():
        return None
    # The name shows in every command of the report, so that a figure says what it was measured on.
    if not (unpacked := work / f"{name}-as-jpeg.npz").exists():
        arrays = dict(np.load(packed))
        np.savez(unpacked, **arrays | {key: from_sheet(arrays[key]) for key in IMAGES})
    return unpacked


def save_stand_ins(folder):
    """Write a few random images in the shape of each set, for a rehearsal."""
    random = np.random.default_rng(0)
    for name in SETS:
        shape, arrays = (28, 28, 1) if name == "mnist" else (SIDE, SIDE, 3), {}
        for split, count in (("train", 60), ("test", 20)):
            images = random.integers(256, size=(count, *shape), dtype=np.uint8)
            arrays |= {f"x_{split}": images, f"y_{split}": np.arange(count) % 2}
        np.savez(stand_in := folder / "random.npz", **arrays)
        save(folder, name, stand_in, jpeg=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="*", default=SETS)
    parser.add_argument("--jpeg", action="store_true", help="pack a CIFAR set into a third of the size")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for entry in arguments.sets:
        name, _, path = entry.partition("=")
        file = save(arguments.folder, name, path or name, arguments.jpeg)
        print(f"{file}: {file.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
