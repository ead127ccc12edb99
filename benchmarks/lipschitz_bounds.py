"""Bounds on well-known networks, and ``orthogonalize_`` on a trained ResNet-18.

Each bound is set beside the slope that a power iteration finds at one input, which no true bound is below.
timm's weights are downloaded; torchvision's models have their starting weights. Times are CPU time on one
thread.
"""

import argparse
import copy
import time

import timm
import torch
import torchvision
from timing import hardware, header, row
from torch import nn

import orthokit as ok

MODELS = [
    "timm/resnet18.a1_in1k",
    "timm/mobilenetv2_100.ra_in1k",
    *(f"torchvision/{name}" for name in ("resnet50", "vgg11", "densenet121", "mobilenet_v2")),
    "torchvision/mobilenet_v3_small",
    "timm/vit_tiny_patch16_224",
]


def build(name):
    library, name = name.split("/")
    if library == "timm":
        return timm.create_model(name, pretrained="." in name).eval()
    return torchvision.models.get_model(name).eval()


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def steepest_slope(model, example):
    # A Jacobian-vector product as the gradient of a vector-Jacobian product needs no forward-mode rules.
    output = model(example := example.clone().requires_grad_())
    left = torch.randn_like(output).requires_grad_()
    for _ in range(5):
        (right,) = torch.autograd.grad(output, example, left, create_graph=True)
        (product,) = torch.autograd.grad(right, left, right.detach() / right.detach().abs().max())
        slope, left = right.double().norm() / left.norm(), (product / product.abs().max()).requires_grad_()
    return slope.item()


def bounds(names):
    header("Model, at 224 px", "Bound", "Slope found", "Seconds")
    example = torch.randn(1, 3, 224, 224)
    for name in names:
        model = build(name).requires_grad_(False)
        try:
            bound, seconds = timed(ok.lipschitz_bound, model, example)
        except ok.InputError as error:
            row(name, error, "", "")
        else:
            row(name, f"{bound:.2g}", f"{steepest_slope(model, example):.2g}", seconds)


def orthogonalise():
    trained = build(MODELS[0])
    model, seconds = timed(ok.orthogonalize_, copy.deepcopy(trained))
    sizes, deviations, cosines = {}, [], []
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, inputs: sizes.update({layer: inputs[0].shape[2:]}))
    model(torch.zeros(1, 3, 224, 224))
    for layer, before in zip(layers, (m for m in trained.modules() if isinstance(m, nn.Conv2d)), strict=True):
        values = ok.singular_values(layer, sizes[layer])
        # A strided 1×1 layer that widens cannot have full rank, whatever its weights.
        rank = min(layer.out_channels, layer.weight[0].numel()) * sizes[layer].numel() // layer.stride[0] ** 2
        deviations.append((values[:rank] - 1).abs().max().item())
        cosines.append(torch.cosine_similarity(layer.weight.flatten(), before.weight.flatten(), 0).item())
    header(
        "Layers", "Seconds", "Largest distance of a singular value from 1", "Cosine with the trained weight"
    )
    row(len(layers), seconds, max(deviations), f"{min(cosines):.2f} to {max(cosines):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["bounds", "orthogonalize"])
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware())
    bounds(arguments.models) if arguments.table == "bounds" else orthogonalise()


if __name__ == "__main__":
    main()
