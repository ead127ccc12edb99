"""Photos for the benchmarks: seeded splits of five real sets, and crops of scikit-learn's two samples.

``python benchmarks/photos.py SETS OUT`` links ``OUT/SET-N/{train,test}/CLASS/FILE``, with N training photos a
class. ``SETS`` holds these folders:

- ``flowers``: ``*/CLASS/FILE``, 20 photos of ten classes each of Oxford Flowers-102 (Nilsback and Zisserman)
- ``neu``: GitHub's siddhartamukherjee/NEU-DET-Steel-Surface-Defect-Detection at 351bee2 (Song and Yan)
- ``covid``: Dilara-Benli/covid19_image_classification at f41f7df (chest X-rays collected by Raikote)
- ``rsscn7``: palewithout/RSSCN7 at 6d77849 (Zou, Ni, Zhang and Wang)
- ``elpv``: zae-bayern/elpv-dataset at 411fd72 (Buerhop-Lutz, Deitsch and others)
"""

import argparse
import hashlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

# Test photos of each class. One of ELPV's grades has only 6 to spare.
TEST_PHOTOS = {"flowers": 10, "neu": 25, "covid": 40, "rsscn7": 20, "elpv": 40}
SHOTS = (10, 100)


def labelled(sets, name):
    """Return each photo of a set with its class."""
    root = sets / name
    if name == "neu":
        return [(file, file.stem.rpartition("_")[0]) for file in root.glob("IMAGES/*.jpg")]
    if name == "elpv":
        table = root / "src/elpv_dataset/data/labels.csv"
        rows = map(str.split, table.read_text().splitlines())
        return [(table.parent / file, f"grade_{round(3 * float(grade))}") for file, grade, _ in rows]
    pattern = {"flowers": "*/*/*", "covid": "Covid19-dataset/*/*/*", "rsscn7": "*/*.jpg"}[name]
    return [(file, file.parent.name) for file in root.glob(pattern)]


def split(sets, name, seed=0, most=SHOTS[-1]):
    """Return the training and the test files of each class, shuffled. Of identical files, one is kept."""
    classes = defaultdict(dict)
    for file, label in sorted(labelled(sets, name)):
        classes[label][hashlib.sha256(b"%d " % seed + file.read_bytes()).digest()] = file
    train, test = {}, {}
    for label, by_hash in sorted(classes.items()):
        files = [by_hash[key] for key in sorted(by_hash)]
        spare = len(files) - max(SHOTS) if name == "elpv" else len(files)
        count = min(TEST_PHOTOS[name], spare)
        test[label], train[label] = files[:count], files[count:][:most]
    return train, test


def link(folder, files):
    """Make class folders from a mapping of each class to its files, and return their parent."""
    for label, own in files.items():
        (folder / label).mkdir(parents=True)
        for number, file in enumerate(own):
            (folder / label / f"{folder.name}_{number:03}_{file.name}").symlink_to(file.resolve())
    return folder


def class_files(folder):
    """Return the files of each class folder."""
    return {place.name: sorted(place.iterdir()) for place in sorted(folder.iterdir())}


def write_splits(sets, out, seed=0):
    """Link class folders at each size that a set allows. The sizes share one test split."""
    for name in TEST_PHOTOS:
        train, test = split(sets, name, seed)
        for shots in SHOTS:
            if min(map(len, train.values())) >= shots:
                link(out / f"{name}-{shots}/train", {label: own[:shots] for label, own in train.items()})
                link(out / f"{name}-{shots}/test", test)


def write_photos(folder, count, size=(500, 375)):
    """Fill two class folders, unless that has been done. The default size is ImageNet's usual one."""
    from sklearn.datasets import load_sample_images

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    write_splits(**vars(parser.parse_args()))
