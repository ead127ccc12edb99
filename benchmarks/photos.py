"""JPEG files for the benchmarks that read folders: random crops of scikit-learn's two sample photos."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images


def write_photos(folder, count, size=(500, 375)):
    """Fill two class folders, unless that has been done. The default size is ImageNet's usual one."""
    if len(list(folder.glob("*/*.jpg"))) != count:
        random, photos = (
            np.random.default_rng(count),
            [Image.fromarray(one) for one in load_sample_images().images],
        )
        for number in range(count):
            (place := folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            left, top = random.uniform(0, 140), random.uniform(0, 52)
            crop = photos[number % 2].resize(
                size, Image.Resampling.BILINEAR, (left, top, left + 500, top + 375)
            )
            crop.save(place / f"{number}.jpg", quality=90)
    return folder
