"""The penalty's value and gradient over every convolution, beside the literal formula.

python benchmarks/penalty_speed.py [--device cuda] [--models resnet18 ...] [--memory] [--step]
"""

import argparse
import functools
import itertools

import timm
import torch
import torchvision
from timing import hardware, header, medians, row, seconds
from torch import nn
from torch.profiler import ProfilerActivity, profile

import orthokit as ok
from orthokit._core.hardware import has_fast_bfloat16
from orthokit.operators import named_layers


def chain(kind, widths, size, stride=1):
    return [kind(inputs, outputs, size, stride) for inputs, outputs in itertools.pairwise(widths)]


def unet():
    """The layers of the original U-Net. Only their weights matter here."""
    widths = [64, 128, 256, 512, 1024]
    down = chain(nn.Conv2d, [3, *(width for width in widths for _ in range(2))], 3)
    up = chain(nn.Conv2d, [1024, *(width for width in widths[-2::-1] for _ in range(2))], 3)
    return nn.Sequential(*down, *chain(nn.ConvTranspose2d, widths[::-1], 2, 2), *up)


MODELS = {
    "resnet18": torchvision.models.resnet18,
    "resnet50": torchvision.models.resnet50,
    "mobilenet_v3": torchvision.models.mobilenet_v3_large,
    "convnext": torchvision.models.convnext_tiny,
    "resnext50": torchvision.models.resnext50_32x4d,
    "vit_small": functools.partial(timm.create_model, "vit_small_patch16_224"),
    "unet": unet,
    "1d_kernel_31": lambda: nn.Sequential(*chain(nn.Conv1d, [1, 32, 64, 64, 128, 128], 31)),
    "3d": lambda: nn.Sequential(*chain(nn.Conv3d, [1, 32, 64, 64, 128, 128], 3)),
    "toy": lambda: nn.Sequential(*chain(nn.Conv2d, [1, 8, 16, 16], 3)),
}
# These two keep their weights in linear layers, so those count as well.
WITH_LINEAR = ("convnext", "vit_small")


def literal(layer):
    """‖conv(K, K) − target‖², as the paper writes it, with all groups in one convolution."""
    weight = layer.weight
    if isinstance(layer, nn.Linear):
        products = weight @ weight.T
        return (products - torch.eye(len(weight), device=weight.device)).square().sum()
    padding = [(size - 1) // step * step for size, step in zip(layer.kernel_size, layer.stride, strict=True)]
    batch = weight.unflatten(0, (layer.groups, -1)).transpose(0, 1).flatten(1, 2)
    convolve = getattr(torch, f"conv{len(padding)}d")
    products = convolve(batch, weight, None, layer.stride, padding, 1, layer.groups)
    target = torch.zeros_like(products)
    centre = (size // 2 for size in products.shape[2:])
    target[(..., *centre)] = torch.eye(len(batch), device=weight.device).repeat(1, layer.groups)
    return (products - target).square().sum()


def with_gradient(model, value, bfloat16=False):
    def job():
        model.zero_grad()
        with torch.autocast(
            next(model.parameters()).device.type, torch.bfloat16, bfloat16, cache_enabled=False
        ):
            total = value()
        total.backward()

    return job


def in_cuda_graph(job):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        seconds(job, 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        job()
    return graph.replay


def peak_megabytes(job, model):
    """Return the most tensor memory that the job holds at once, gradients included."""
    model.zero_grad()
    if next(model.parameters()).is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        job()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0).max().item() / 1e6


def compare(name, device, memory):
    model = MODELS[name]().to(device)
    layers = [
        layer
        for layer in named_layers(model).values()
        if name in WITH_LINEAR or not isinstance(layer, nn.Linear)
    ]
    penalty = ok.OrthogonalityPenalty(model, 1.0, layers=layers)

    def formula():
        return sum(map(literal, layers))

    jobs = {"ours": with_gradient(model, penalty), "literal": with_gradient(model, formula)}
    first_call = seconds(jobs["ours"])
    ours = torch.cat([layer.weight.grad.flatten() for layer in layers])
    with torch.backends.cudnn.flags(enabled=False):  # Its float32 shortcuts are too coarse for a reference.
        jobs["literal"]()
    theirs = torch.cat([layer.weight.grad.flatten() for layer in layers])
    gap = (ours - theirs).norm() / theirs.norm()
    assert gap < 1e-2, f"The two gradients differ by {gap:.1%}."
    peaks = [peak_megabytes(job, model) for job in jobs.values()] if memory else ["", ""]
    if has_fast_bfloat16(device):
        jobs["ours16"] = with_gradient(model, penalty, bfloat16=True)
    if device.type == "cuda":
        jobs["literal"] = in_cuda_graph(with_gradient(model, formula, bfloat16=True))
    times = medians(jobs, warm_up=1 + 2 * (device.type == "cuda"))
    half = [times["ours16"], times["literal"] / times["ours16"]] if "ours16" in times else ["", ""]
    row(name, times["literal"], times["ours"], times["literal"] / times["ours"], *half, first_call, *peaks)


def step_overhead(device):
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, fused=True)
    penalty = ok.OrthogonalityPenalty(model, layers=nn.Conv2d)
    images = torch.randn(256, 3, 224, 224, device=device).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (256,), device=device)

    def step(extra):
        with_gradient(model, lambda: nn.functional.cross_entropy(model(images), labels) + extra(), True)()
        optimizer.step()

    times = medians({"plain": lambda: step(int), "penalised": lambda: step(penalty)}, rounds=21, warm_up=4)
    header("ResNet-50 step, ms", "With the penalty, ms", "Added")
    row(*times.values(), f"{times['penalised'] / times['plain'] - 1:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--memory", action="store_true", help="also measure peak memory")
    parser.add_argument("--step", action="store_true", help="also time a ResNet-50 step, batch 256 at 224 px")
    arguments = parser.parse_args()
    form = "bfloat16, in a CUDA graph" if arguments.device.type == "cuda" else "float32"
    print(f"{hardware(arguments.device)}. The literal formula is {form}.")
    header(
        *("Model", "Literal, ms", "float32, ms", "Ratio", "bfloat16, ms", "Ratio"),
        *("First call, s", "Our peak, MB", "Literal peak, MB"),
    )
    for name in arguments.models:
        compare(name, arguments.device, arguments.memory)
    if arguments.step:
        step_overhead(arguments.device)


if __name__ == "__main__":
    main()
