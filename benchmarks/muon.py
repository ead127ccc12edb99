"""``ok.Muon`` beside timm's Muon for speed, and beside tuned AdamW for accuracy in a plain loop."""

import argparse
import copy

import numpy as np
import timm
import torch
from protocol import SEEDS, reduced
from timing import hardware, header, medians, row
from timm.optim.muon import Muon as TimmMuon
from torch.nn.functional import cross_entropy

import orthokit as ok
from orthokit.models import NETWORKS, Shape


def speed():
    header("Model", "Iterations", "timm, ms", "orthokit, ms", "Ratio")
    for name in ("resnet18", "vit_small_patch16_224"):
        models = (model := timm.create_model(name)), copy.deepcopy(model)
        for pair in zip(*(one.parameters() for one in models), strict=True):
            pair[0].grad = torch.randn_like(pair[0])
            pair[1].grad = pair[0].grad.clone()
        for steps in (3, 5):
            # Both get plain parameters, so that the same matrices are orthogonalised.
            theirs = TimmMuon(models[0].parameters(), 1e-4, nesterov=True, ns_steps=steps)
            ours = ok.Muon(models[1].parameters(), 1e-4, weight_decay=0, ns_steps=steps)
            times = medians({"timm": theirs.step, "ours": ours.step}, rounds=7, warm_up=1)
            row(name, steps, times["timm"], times["ours"], times["timm"] / times["ours"])


def plain_loop(parts, make_optimizer, seed, scored, epochs):
    torch.manual_seed(seed)
    (images, labels), model = parts["train"], NETWORKS["ocl"](Shape(3, 32, 10, 0.25))
    optimizer = make_optimizer(model.to(memory_format=torch.channels_last))
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(125)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for rows in batches:
            optimizer.zero_grad()
            cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            predicted = torch.cat([model.eval()(some).argmax(1) for some in parts[scored][0].split(250)])
    return 100 * (predicted == parts[scored][1]).double().mean().item()


def accuracy(data, epochs):
    parts = {
        name: (torch.tensor(part.images).movedim(3, 1) / 64 - 2, torch.tensor(part.labels).long())
        for name, part in reduced(data).parts.items()
    }
    adamw = {
        f"AdamW, lr {lr}, decay {decay}": lambda m, lr=lr, decay=decay: torch.optim.AdamW(
            m.parameters(), lr, weight_decay=decay
        )
        for lr, decay in ((0.0007, 0.1), (0.002, 0.1), (0.006, 0.1), (0.002, 1.0))
    }
    tuning = {name: plain_loop(parts, make, 0, "val", epochs) for name, make in adamw.items()}
    print("\nValidation:", tuning)
    best = max(tuning, key=tuning.get)
    arms = {best: adamw[best], "ok.Muon(model)": ok.Muon}
    scores = {
        name: [plain_loop(parts, make, seed, "test", epochs) for seed in SEEDS] for name, make in arms.items()
    }
    header("Optimiser", "Test accuracy", "Against AdamW")
    for name, own in scores.items():
        row(name, f"{np.mean(own):.2f}", "" if name == best else ok.paired_difference(own, scores[best]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="cifar10 or an .npz file, to measure accuracy and not speed")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    print(hardware())
    accuracy(arguments.data, arguments.epochs) if arguments.data else speed()
