"""The reduced protocol that the accuracy benchmarks share, and its statistics.

10,000 training images, quarter widths, the last epoch's weights. Settings are chosen on 5,000 other
training images with seed 0, and reported on the whole test split with seeds 1, 2 and 3.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

import numpy as np
import torch

from orthokit import paired_difference
from orthokit._core.distributed import World, choose_device
from orthokit._core.errors import Diverged
from orthokit._core.isolation import seeded
from orthokit.config.options import Options
from orthokit.data import Part, open_source
from orthokit.experiments import ResultCache, tune_and_repeat
from orthokit.training import make_plan, run_experiment

SEEDS = (1, 2, 3)
_PROTOCOL = {
    **{"model": "ocl", "width": 0.25, "epochs": 10, "batch_size": 128, "seed": 0},
    **{"head": "linear", "init": "default", "label_smoothing": 0.0, "shift": 2, "cutout": 0},
}


def parser(description):
    """Return the arguments that every accuracy benchmark takes."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", nargs="+", required=True, help="named sets or .npz files")
    arguments.add_argument("--log", type=Path, default=Path("runs/benchmarks.jsonl"), help="finished runs")
    return arguments


def tensors(source, split):
    """Return a split's pixels, with the channels last, and its labels."""
    part = source.parts[split]
    return torch.tensor(part.images).view(*part.images.shape[:3], -1), torch.tensor(part.labels).long()


@functools.lru_cache(maxsize=2)
def reduced(data, count=10_000, noise=0.0, imbalance=1):
    """Return a source with fewer training images, some label noise, or a long tail."""
    source = open_source(data)
    whole, classes = source.parts["train"], len(source.classes)
    random = np.random.default_rng(0)
    val, rest = np.split(random.permutation(len(whole.labels)), [5000])
    shares = float(imbalance) ** -np.linspace(0, 1, classes)
    sizes = np.rint(count * shares / shares.sum()).astype(int)
    train = np.concatenate([rest[whole.labels[rest] == label][:size] for label, size in enumerate(sizes)])
    noisy = random.random(len(train)) < noise
    labels = np.where(noisy, random.integers(classes, size=len(train)), whole.labels[train])
    parts = {"train": Part(whole.images[train], labels), "val": Part(whole.images[val], whole.labels[val])}
    return dataclasses.replace(source, parts=source.parts | parts)


class Study:
    """Runs experiments, and saves each as it ends so that a study can be stopped and continued."""

    def __init__(self, log, networks=None, protocol=_PROTOCOL):
        log.parent.mkdir(parents=True, exist_ok=True)
        self.world, self.networks, self.protocol = World(choose_device("auto")), networks or {}, protocol
        self.cache = ResultCache(log, self.world)

    def run(self, data, *, split="test", count=10_000, noise=0.0, imbalance=1, **settings):
        """Return one run's metrics on one split."""
        settings = self.protocol | settings
        key = [Path(data).stem, split, count, noise, imbalance, settings]
        return self.cache.get(
            key, lambda: self._train(reduced(data, count, noise, imbalance), split, settings)
        )

    def tuned(self, data, candidates, **settings):
        """Choose among candidate settings on validation, and return the choice and its test runs."""

        def run(_, candidate, seed):
            if seed is None:
                accuracy = self.run(data, split="val", **settings | candidate)["accuracy"]
                return {"validation": np.nan_to_num(accuracy)}
            return self.run(data, seed=seed, **settings | candidate)

        return tune_and_repeat({"": candidates}, run, SEEDS)[""]

    def _train(self, source, split, settings):
        own = self.networks.get(settings.get("model"))
        options = Options(**settings | ({"model": "ocl"} if own else {}), progress=False)
        plan = make_plan(source, options, self.world)
        # With no validation images the loop keeps its last epoch, and tests on the split given.
        plan = plan.with_data(val=plan.data.val.take(slice(0)), test=getattr(plan.data, split))
        with seeded(settings["seed"], torch.device("cpu")):
            model = own(plan.config.spec.architecture) if own else None
        try:
            metrics = run_experiment(plan, model).metrics
        except Diverged:
            return dict.fromkeys(("accuracy", "calibration", "seconds"), float("nan"))
        return {
            "accuracy": 100 * metrics["test_accuracy"],
            "calibration": 100 * metrics["calibration_error"],
            "seconds": metrics["seconds"],
        }


def mean(runs, figure="accuracy"):
    """Return a figure's mean over runs."""
    return np.mean([run[figure] for run in runs])


def paired(runs, baseline, figure="accuracy"):
    """Format the mean difference from the baseline, seed by seed, with its 95% interval."""
    return str(paired_difference(*([run[figure] for run in arm] for arm in (runs, baseline))))
