import functools
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from torch import nn

from orthokit import init

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers share the cores, so every library in them gets one thread."""
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _steady_threads():
    """The command would otherwise fit this process's threads to the load, and so change the rounding."""
    with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(torch.get_num_threads())):
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def digits():
    """Real 8×8 images from 0 to 1, and their labels."""
    from sklearn.datasets import load_digits

    data = load_digits()
    return torch.tensor(data.images[:, None] / 16, dtype=torch.float32), torch.tensor(data.target)


@pytest.fixture(scope="session")
def write_folder(digits):
    """Write some digits as class folders: ``write_folder(root, {"name": digit}, count, skip)``."""
    images, labels = digits

    def write(root, classes, count=12, skip=0):
        for name, digit in classes.items():
            (root / name).mkdir(parents=True, exist_ok=True)
            for number, image in enumerate(images[labels == digit][skip : skip + count, 0], skip):
                Image.fromarray(np.uint8(image.numpy() * 255)).save(root / name / f"{number}.png")
        return root

    return write


@pytest.fixture(scope="module")
def brief_sup_walsh():
    """A comparison trains its Sup-Walsh arm many times, and these tests are not about what that learns."""
    with mock.patch.object(init, "sup_walsh_", functools.partial(init.sup_walsh_, steps=2, projection="pca")):
        yield


@pytest.fixture(scope="session")
def pretrained(digits):
    """A small network that has been trained, which takes the path of a published one with no download."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        body = [nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 12, 3), nn.ReLU()]
        model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(48, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for images, labels in list(zip(*(part[900:].split(50) for part in digits), strict=True)) * 3:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model((images - 0.3) / 0.37), labels).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture
def two_ranks(tmp_path):
    """Run a script as ranks 0 and 1, each given its rank and a folder, and return what each saved there."""

    def run(script):
        workers = [subprocess.Popen([sys.executable, script, str(rank), tmp_path]) for rank in range(2)]
        try:
            assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
        finally:
            for worker in workers:
                worker.kill()
        return [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]

    return run
