"""Decoded pixels against OpenCV's on public test files, and the time that decoding takes.

The files are PngSuite (Willem van Schaik; GitHub's lunapaint/pngsuite) and GitHub's
recurser/exif-orientation-examples (Dave Perrett). Comparing needs ``pip install opencv-python-headless``.
The timing uses only what older releases have too.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image
from timing import hardware, header, row

from orthokit.data import PixelFormat, pixel_chunks, to_pixels

# Each case's suffix, width and height, the side that it is read at, and how many files.
CASES = {
    "JPEG, 500×375 to 224": ("jpg", (500, 375), 224, 200),
    "JPEG, 500×375 to 32": ("jpg", (500, 375), 32, 300),
    "JPEG, 12 megapixels to 224": ("jpg", (4032, 3024), 224, 16),
    "JPEG, 64×64": ("jpg", (64, 64), 64, 1500),
    "PNG, 500×375 to 224": ("png", (500, 375), 224, 50),
    "PNG, 32×32": ("png", (32, 32), 32, 2000),
}


def by_opencv(path):
    """Return RGB from 0 to 255, upright and on white."""
    import cv2

    values = cv2.imread(str(path), cv2.IMREAD_UNCHANGED if path.suffix == ".png" else cv2.IMREAD_COLOR)
    values = np.atleast_3d(values) / np.iinfo(values.dtype).max
    opacity = values[..., 3:] if values.shape[2] == 4 else 1
    return 255 * (values[..., 2::-1] * opacity + 1 - opacity) * np.ones(3)


def agreement(folders):
    header("Files", "Valid", "Within 1.5 levels", "The others, with their largest difference")
    for folder in folders:
        differences = {}
        for path in sorted(
            [*folder.glob("[!x]*.png"), *folder.glob("*.jpg")]
        ):  # PngSuite's x files are corrupt.
            expected = by_opencv(path)
            (chunk,) = pixel_chunks([path], PixelFormat(*expected.shape))
            differences[path.name] = (
                np.abs(chunk.pixels[0].numpy() - expected).max() if chunk.rows else np.inf
            )
        others = [f"{name} {apart:.0f}" for name, apart in differences.items() if apart > 1.5]
        row(folder, len(differences), len(differences) - len(others), ", ".join(others))


def speed():
    header("Files", "ms a file")
    photo = Image.fromarray(load_sample_image("china.jpg"))
    for name, (suffix, size, side, count) in CASES.items():
        with tempfile.TemporaryDirectory() as work:
            photo.resize(size).save(path := Path(work, f"photo.{suffix}"), quality=90)
            times = []
            for _ in range(5):
                start = time.perf_counter()
                to_pixels([path] * count, PixelFormat(side, side, 3))
                times.append(time.perf_counter() - start)
        row(name, 1000 * min(times) / count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="of test files; with none, decoding is timed")
    folders = parser.parse_args().folders
    print(hardware())
    agreement(folders) if folders else speed()
