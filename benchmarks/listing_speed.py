"""Time to list and label a download, for more and more files, beside torchvision's ImageFolder."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

from timing import hardware, header, row
from torchvision.datasets import ImageFolder

from orthokit.data import open_source

CLASSES = 100


def write_files(root, numbers):
    """Listing opens no image, so these are empty. Each has its class in its folder, and in a table."""
    for label in range(CLASSES):
        (root / f"images/class{label}").mkdir(parents=True, exist_ok=True)
    for number in numbers:
        os.close(os.open(f"{root}/images/class{number % CLASSES}/n{number}.jpg", os.O_CREAT))
    rows = (f"n{number},kind{number % 7}\n" for number in range(numbers.stop))
    (root / "labels.csv").write_text("id,label\n" + "".join(rows))


def measure(read, path):
    """Return the processor seconds that a reader takes, and how often it lists each folder."""
    with mock.patch("os.scandir", wraps=os.scandir) as scandir:
        start = time.process_time()
        read(path)
        took = time.process_time() - start
    folders = [os.fspath(call.args[0]) for call in scandir.call_args_list]
    return took, max(map(folders.count, folders))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[50_000, 500_000])
    arguments = parser.parse_args()
    print(hardware())
    header("Files", "Reader", "Processor seconds", "µs a file", "Listings of a folder")
    with tempfile.TemporaryDirectory() as work:
        root, written = Path(work), 0
        readers = {
            "ImageFolder": (ImageFolder, root / "images"),
            "Class folders": (open_source, root / "images"),
            "A table of bare ids": (open_source, root),
        }
        for count in sorted(arguments.files):
            write_files(root, range(written, count))
            written = count
            for name, (read, path) in readers.items():
                took, listings = measure(read, path)
                row(f"{count:,}", name, took, took / count * 1e6, listings)


if __name__ == "__main__":
    main()
