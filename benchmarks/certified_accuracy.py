"""Certified accuracy: of ``train --certify``, and beside other libraries' orthogonal layers at equal time.

python benchmarks/certified_accuracy.py train --data cifar10 --radius 36/255 --flip --epochs 10
python benchmarks/certified_accuracy.py peers --data cifar10 --radius 36/255 --flip --seconds 60

``peers`` needs ``pip install --no-deps orthogonium deel-torchlip``. All its arms have one network, loss,
schedule and loop, and differ in how the matrices stay orthogonal and in their optimiser. Each peer's rate is
chosen on 5,000 training images in shorter runs. Set OMP_NUM_THREADS=1, as it counts CPU time.
"""

import argparse
import functools
import itertools
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import torch
from protocol import tensors
from timing import hardware, header, row
from torch import nn
from torch.nn.utils import parametrize

import orthokit as ok
from orthokit._core.distributed import World, choose_device
from orthokit._core.hardware import has_fast_bfloat16
from orthokit.data import Augmentation, epoch_draws, open_source
from orthokit.experiments import ResultCache
from orthokit.models import (
    certified_defaults,
    certified_groups,
    certified_network,
    certified_optimizer,
    finish_certified_,
)

CPU = torch.device("cpu")
ATTACKED, HELD_OUT = 200, 5000
SECONDS_AN_EPOCH = 10  # Roughly, as the recipe's defaults follow the epochs.
FIRST_LRS = {"Adam": 0.016, "Muon": 0.12}


def train(source, data, radius, options):
    """Run the command on every training image, then attack the saved model inside and outside its radii."""
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        run = ok.train(data, certify=radius, validation=0, report=False, out=out, **options)
        took, classifier = time.process_time() - start, ok.load(out, device="cpu")
    pixels = tensors(source, "test")[0][:ATTACKED]
    predictions = classifier.predict(pixels.numpy())
    labels = torch.tensor([classifier.classes.index(one.label) for one in predictions])
    radii = torch.tensor([one.radius for one in predictions])
    # The normaliser only subtracts a mean from pixels scaled to 1, so lengths are the same after it.
    attack = functools.partial(
        ok.analysis.pgd_attack, classifier.model, classifier.normaliser(pixels), labels
    )
    return {
        **{name: classifier.options[name] for name in ("epochs", "width")},
        "CPU seconds": took,
        "training seconds": run.metrics["seconds"],
        "clean": f"{100 * run.metrics['test_accuracy']:.2f}",
        "certified": f"{100 * run.metrics['certified_accuracy']:.2f}",
        "bound": f"{run.metrics['lipschitz_bound']:.4f}",
        **{f"of {ATTACKED} fooled at {k}× their radius": int(attack(k * radii)[1].sum()) for k in (1, 2)},
    }


def peer_layer(library, inputs, outputs):
    if library == "deel-torchlip":
        from deel.torchlip import SpectralLinear

        return SpectralLinear(inputs, outputs, bias=False)
    from orthogonium.layers.linear import OrthoLinear
    from orthogonium.reparametrizers import CHOLESKY_ORTHO_PARAMS

    if outputs <= inputs:  # Cholesky is its quickest method, and orthogonalises rows.
        return OrthoLinear(inputs, outputs, bias=False, ortho_params=CHOLESKY_ORTHO_PARAMS)
    return OrthoLinear(inputs, outputs, bias=False)


def peer_optimizer(model, library, name, lr, recipe):
    """Put the library's layers in the model. Biases and the head keep the recipe's rates."""
    groups = certified_groups(model)
    for index, layer in enumerate(model[:-1]):
        if isinstance(layer, nn.Linear):
            model[index] = peer_layer(library, layer.in_features, layer.out_features)
            for group in groups:
                own = model[index].parametrizations.weight.original
                group["params"] = [own if part is layer.weight else part for part in group["params"]]
    for group in groups:
        if group.get("use_muon", True):
            group |= {"lr": lr} | ({"use_muon": False, "lr_multiplier": 1} if name == "Adam" else {})
    return ok.Muon(groups, recipe["rate"], momentum=recipe["momentum"], weight_decay=0)


def timed_run(source, radius, width, flip, library, name, lr, seconds, split):
    """Train for this much CPU time, and certify the weights as they are."""
    torch.manual_seed(int(split == "test"))
    pixels, labels = tensors(source, "train")
    if split == "test":
        held_pixels, held_labels = tensors(source, "test")
    else:
        held, rest = torch.randperm(len(labels)).tensor_split([HELD_OUT])
        held_pixels, held_labels, pixels, labels = pixels[held], labels[held], pixels[rest], labels[rest]
    shape, mean = pixels[0].movedim(2, 0).shape, pixels[:2000].float().mean((0, 1, 2))
    recipe = certified_defaults(shape, len(labels), round(seconds / SECONDS_AN_EPOCH), on_gpu=False)
    use_bfloat16 = has_fast_bfloat16(CPU)
    model = certified_network(shape, len(source.classes), width)
    criterion = ok.CertifiedLoss(model, radius)
    if library == "orthokit":
        optimizer = certified_optimizer(model, recipe["rate"], recipe["momentum"], use_bfloat16=use_bfloat16)
    else:
        optimizer = peer_optimizer(model, library, name, lr, recipe)
    peaks = [group["lr"] for group in optimizer.param_groups]
    epochs = (epoch_draws(len(labels), recipe["batch_size"], 0, epoch, CPU) for epoch in itertools.count())
    augmentation, seen, start = Augmentation(recipe["shift"], flip, 0), 0, time.process_time()
    for draws in itertools.chain.from_iterable(epochs):
        if (done := (time.process_time() - start) / seconds) >= 1:
            break
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(done / 0.05, (1 - done) / 0.95)
        inputs = (augmentation.apply(pixels[draws[:, 0]], draws, None) - mean).div_(255).movedim(3, 1)
        with parametrize.cached():
            for layer in model:  # A peer's weights are made in float32, as the constraint's are.
                getattr(layer, "weight", None)
            with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
                loss = criterion(model(inputs), labels[draws[:, 0]], done)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not seen:  # The first step of a process loads code.
            start = time.process_time()
        seen += len(draws)
    if library == "orthokit":
        finish_certified_(model)
    for layer in filter(parametrize.is_parametrized, model):
        parametrize.remove_parametrizations(layer, "weight")
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        return {"epochs": seen / len(labels), "bound": "diverged", "clean": 0.0, "certified": 0.0}
    inputs = ((held_pixels - mean) / 255).movedim(3, 1)
    predicted, radii = ok.certify(model, inputs)
    return {
        "epochs": seen / len(labels),
        "bound": ok.lipschitz_bound(model[:-1], inputs[:2]),
        "clean": 100 * (predicted == held_labels).float().mean().item(),
        "certified": 100 * ((predicted == held_labels) & (radii > radius)).float().mean().item(),
    }


def best_lr(score, lr):
    """Double or halve the rate until both of its neighbours score lower."""
    for factor in (2, 0.5):
        while score(lr * factor) > score(lr):
            lr *= factor
    return lr


def peers(source, cache, arguments):
    setting = arguments.radius, arguments.width or 1.0, arguments.flip

    def run(*arm):
        return cache.get(
            [Path(arguments.data).stem, *setting, *arm], lambda: timed_run(source, *setting, *arm)
        )

    header("Layers", "Optimiser", "Rate", "CPU seconds", "Epochs", "Bound", "Clean", "Certified")
    arms = [("orthokit", "Muon", None, arguments.seconds / share) for share in (1, 3)]
    for name, library in itertools.product(FIRST_LRS, ("orthogonium", "deel-torchlip")):
        arms.append((library, name, FIRST_LRS[name], arguments.seconds))
    for library, name, first, seconds in arms:
        trial = functools.partial(run, library, name)
        lr = first and best_lr(lambda lr, trial=trial: trial(lr, arguments.trial, "val")["certified"], first)
        row(library, name, lr or "default", seconds, *trial(lr, seconds, "test").values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["train", "peers"])
    parser.add_argument("--data", required=True, help="a named set or an .npz file, with a test split")
    parser.add_argument("--radius", required=True, type=lambda text: float(Fraction(text)))
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--width", type=float)
    parser.add_argument("--flip", action="store_true", help="mirror images, as is usual on CIFAR-10")
    parser.add_argument("--seconds", type=float, default=60, help="of each peer's final run")
    parser.add_argument("--trial", type=float, default=10, help="seconds of each run that tries a rate")
    parser.add_argument("--log", type=Path, default=Path("runs/certified.jsonl"), help="finished runs")
    arguments = parser.parse_args()
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    source, cache = open_source(arguments.data), ResultCache(arguments.log, World(CPU))
    print(hardware(CPU if arguments.study == "peers" else choose_device("auto")))
    if arguments.study == "peers":
        peers(source, cache, arguments)
    else:
        options = {"epochs": arguments.epochs, "width": arguments.width, "flip": arguments.flip, "seed": 1}
        key = [Path(arguments.data).stem, arguments.radius, options]
        result = cache.get(key, lambda: train(source, arguments.data, arguments.radius, options))
        header(*result)
        row(*result.values())


if __name__ == "__main__":
    main()
