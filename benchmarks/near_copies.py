"""Near copies: what they do to a score, how many are found, how many wrongly, and what the search costs.

Times are CPU seconds of this process. ``leaks`` uses only ``orthokit.train``, so it runs on older releases.
"""

import argparse
import io
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from timing import hardware, header, row

import orthokit as ok
from orthokit import data

QUIET = {"device": "cpu", "progress": False}


def resaved(image, random, qualities=(70, 96)):
    image.save(buffer := io.BytesIO(), "JPEG", quality=int(random.integers(*qualities)))
    return Image.open(buffer)


def rescaled(image, random):
    scale = random.uniform(0.6, 1.5)
    return image.resize([round(side * scale) for side in image.size]).resize(image.size)


def turned(image, random):
    turn = image.rotate(random.uniform(-5, 5), Image.Resampling.BILINEAR)
    return ImageEnhance.Brightness(turn).enhance(random.uniform(0.9, 1.1))


def cropped(image, random):
    left, top, right, bottom = random.uniform(0, 0.05, 4)
    box = np.array([left, top, 1 - right, 1 - bottom]) * np.tile(image.size, 2)
    return image.resize(image.size, box=tuple(box))


CHANGES = {
    "JPEG 70–95": resaved,
    "Resized": rescaled,
    "Turned ≤5°": turned,
    "Cropped ≤5%": cropped,
    "Mirrored": lambda image, _: ImageOps.mirror(image),
}


def write_triples(folder, seed):
    """Write 100 random pictures three times. Nothing in them tells their class, so 50% is the truth."""
    random = np.random.default_rng(seed)
    for number in range(100):
        blob = Image.fromarray(random.integers(255, size=(4, 4, 3), dtype=np.uint8))
        blob = blob.resize((16, 16), Image.Resampling.BILINEAR)
        for copy in range(3):
            turn = ImageEnhance.Brightness(blob.rotate(random.uniform(-5, 5)))
            turn = turn.enhance(random.uniform(0.9, 1.1))
            for kind, name, image, quality in (
                ("re-saved", random.bytes(4).hex(), blob, 95 - 5 * copy),
                ("turned, Roboflow's names", f"img{number}_jpg.rf.{random.bytes(16).hex()}", turn, 75),
                ("turned, other names", random.bytes(4).hex(), turn, 75),
            ):
                (place := folder / kind / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
                image.save(place / f"{name}.jpg", quality=quality)


def leaks(arguments):
    """The 60 test files show 20 pictures, so chance gives one run 28 to 72%, 19 times in 20."""
    header("Test accuracy, %", *(f"Seed {seed}" for seed in range(arguments.seeds)))
    scores = defaultdict(list)
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as work:
            write_triples(Path(work), seed)
            for folder in sorted(Path(work).iterdir()):
                run = ok.train(folder, out=Path(work, "run"), overwrite=True, report=False, **QUIET)
                scores[folder.name].append(100 * run.metrics["test_accuracy"])
    for name, accuracies in scores.items():
        row(name, *accuracies)


def as_bytes(part, form):
    return data.to_pixels(part.images, form).round().byte().numpy()


def pooled(name):
    """Return all of a set's images as one part, at 224 px or less."""
    source = data.open_source(name)
    own = data.natural_format(source.parts["train"].images)
    form = data.PixelFormat(
        min(own.height, 224), min(own.width, 224), own.channels, source.white or own.white
    )
    images = np.concatenate([as_bytes(part, form) for part in source.parts.values()])
    return source.name, images, np.concatenate([part.labels for part in source.parts.values()])


def split(images, labels):
    classes = [str(label) for label in range(labels.max() + 1)]
    source = data.Source("images", classes, {"train": data.Part(images, labels)})
    return data.decode_splits(source, data.PixelFormat(*images.shape[1:]))


def by_image(dataset, column):
    splits = dataset.train, dataset.val, dataset.test
    values = np.concatenate([getattr(one.identities, column) for one in splits])
    return values[np.concatenate([one.origins for one in splits]).argsort()]


def joins(arguments):
    """Any join of different pixels counts as wrong, though some sets do hold near copies."""
    header("Set", "Images", "Joined, %", "Test", "With no joins", "Validation", "With no joins")
    for name, images, labels in map(pooled, arguments.data):
        dataset = split(images, labels)
        pictures = by_image(dataset, "pictures")
        different = np.bincount(np.unique([pictures, by_image(dataset, "exact")], axis=1)[0])
        kept, test = data.cut(labels, min(0.2, 10_000 / len(labels)))
        _, val = data.cut(labels[kept], min(0.1, 2_000 / len(kept)))
        joined = 100 * (different[pictures] > 1).mean()
        row(name, f"{len(images):,}", joined, len(dataset.test), len(test), len(dataset.val), len(val))


def found(arguments):
    """Up to 300 images for each change get one changed copy, which is added to the whole set."""
    header("Copies found, %", *CHANGES)
    for name, images, labels in map(pooled, arguments.data):
        random, each = np.random.default_rng(0), min(300, len(images) // len(CHANGES))
        originals = random.permutation(len(images))[: each * len(CHANGES)].reshape(len(CHANGES), each)
        copies = [
            np.atleast_3d(change(Image.fromarray(image.squeeze()), random))
            for change, rows in zip(CHANGES.values(), originals, strict=True)
            for image in images[rows]
        ]
        dataset = split(np.concatenate([images, copies]), np.append(labels, labels[originals]))
        pictures = by_image(dataset, "pictures")
        together = pictures[originals] == pictures[len(images) :].reshape(originals.shape)
        row(name, *(round(100 * fraction) for fraction in together.mean(1)))


def cost(arguments):
    """The search's time includes the fingerprints, the cut, the overlaps and the record."""
    header("Set", "Search, s", "Run, s", "Fraction, %")
    with tempfile.TemporaryDirectory() as out:
        ok.train("digits", out=out, epochs=1, **QUIET)  # Imports count for neither.
        for source in map(data.open_source, arguments.data):
            start = time.process_time()
            ok.train(source, out=out, overwrite=True, epochs=arguments.epochs, **QUIET)
            run, form = time.process_time() - start, ok.load(out).spec.pixels
            parts = {
                name: data.Part(as_bytes(part, form), part.labels) for name, part in source.parts.items()
            }
            decoded, start = data.Source(source.name, source.classes, parts), time.process_time()
            data.decode_splits(decoded, data.PixelFormat(*form.shape)).seen()
            took = time.process_time() - start
            row(source.name, took, run, 100 * took / run)


def growth(_):
    """Random smooth grey pictures of 16 px, of which one in ten has a noisy copy."""
    header("Images", "Search, s", "µs an image", "Copies found, %")
    split(np.uint8(range(20)).reshape(20, 1, 1, 1), np.arange(20) % 2)  # For its imports.
    for count in (20_000, 100_000, 500_000):
        generator, copies = torch.Generator().manual_seed(0), count // 11
        coarse = torch.randint(240, (count, 1, 6, 6), dtype=torch.uint8, generator=generator)
        images = torch.nn.functional.interpolate(coarse, 16, mode="bilinear").movedim(1, 3).contiguous()
        images[-copies:] = images[:copies] + torch.randint_like(images[:copies], 16, generator=generator)
        start = time.process_time()
        dataset = split(images.numpy(), np.arange(count) % 10)
        dataset.seen()
        took, pictures = time.process_time() - start, by_image(dataset, "pictures")
        row(f"{count:,}", took, 1e6 * took / count, 100 * (pictures[:copies] == pictures[-copies:]).mean())


def main():
    parts = {part.__name__: part for part in (leaks, joins, found, cost, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", nargs="+", default=["digits", "mnist", "fashion-mnist"])
    parser.add_argument("--seeds", type=int, default=1, help="for leaks")
    parser.add_argument("--epochs", type=int, help="for cost: a shorter run than the default")
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
