"""The penalty's value and gradient over every convolution, beside a direct conv2d implementation.

python benchmarks/penalty_speed.py [--device cuda] [--models resnet18 ...] [--step 256 224] [--python]
"""

import argparse
import functools
import itertools
import tracemalloc
from unittest import mock

import timm
import torch
import torchvision
from timing import hardware, header, medians, row, seconds
from torch import nn
from torch.profiler import ProfilerActivity, profile

import orthokit as ok
from orthokit._core.hardware import has_fast_bfloat16
from orthokit.operators import named_layers
from orthokit.penalties import _graphs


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
STRENGTH = 1e-4


def direct(layer):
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


def peak_megabytes(job, model, calls=1):
    """Return the most tensor memory that the job holds at once, gradients included."""
    model.zero_grad()
    if next(model.parameters()).is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        seconds(job, calls)
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    tracemalloc.start()  # For the scratch memory that comes from NumPy. The two peaks are added.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        job()
        scratch = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    tensors = torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0).max().item()
    return (tensors + scratch) / 1e6


def compare(name, device, rounds):
    model = MODELS[name]().to(device)
    layers = [
        layer
        for layer in named_layers(model).values()
        if name in WITH_LINEAR or not isinstance(layer, nn.Linear)
    ]
    penalty = ok.OrthogonalityPenalty(model, STRENGTH, layers=layers)

    def formula():
        return STRENGTH * sum(map(direct, layers))

    def gradient():
        return torch.cat([layer.weight.grad.flatten() for layer in layers])

    jobs = {"ours": with_gradient(model, penalty), "direct": with_gradient(model, formula)}
    # On a GPU the second call captures the graph, whose memory counts.
    peaks, ours = [peak_megabytes(jobs["ours"], model, calls=1 if device.type == "cpu" else 2)], gradient()
    # cuDNN's float32 shortcuts are too coarse for a reference.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        peaks.append(peak_megabytes(jobs["direct"], model))
    gap = (ours - gradient()).norm() / ours.norm()
    assert gap < 1e-2, f"The two gradients differ by {gap:.1%}."
    if has_fast_bfloat16(device):
        jobs["ours16"] = with_gradient(model, penalty, bfloat16=True)
    if device.type == "cuda":
        jobs["direct"] = in_cuda_graph(with_gradient(model, formula, bfloat16=True))
        jobs["added"] = torch.autocast("cuda", torch.bfloat16)(penalty.add_gradients_)
    times = medians(jobs, rounds, warm_up=3 if device.type == "cuda" else 1)
    cells = [
        [times[form], times["direct"] / times[form]] if form in times else ["", ""] for form in forms(device)
    ]
    row(name, times["direct"], *itertools.chain(*cells), *peaks)


def forms(device):
    added = {"added": "bfloat16, add_gradients_"} if device.type == "cuda" else {}
    return {"ours": "float32", "ours16": "bfloat16"} | added


def step_overhead(device, batch, side, rounds):
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, fused=True)
    penalty = ok.OrthogonalityPenalty(model, layers=nn.Conv2d)
    images = torch.randn(batch, 3, side, side, device=device).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device=device)

    def step(in_loss=int, afterwards=int):
        with_gradient(model, lambda: nn.functional.cross_entropy(model(images), labels) + in_loss(), True)()
        with torch.autocast(device.type, torch.bfloat16):
            afterwards()
        optimizer.step()

    jobs = {
        "none": step,
        "penalty()": lambda: step(in_loss=penalty),
        "add_gradients_()": lambda: step(afterwards=penalty.add_gradients_),
    }
    times = medians(jobs, rounds, warm_up=4 if device.type == "cuda" else 1)
    header("Penalty", f"ResNet-50 step, batch {batch} at {side} px, ms", "Added")
    for name, time in times.items():
        row(name, time, f"{time / times['none'] - 1:.1%}")


def python_time():
    """Time a GPU's path on the CPU: ResNet-50's 53 layers, one channel wide, with a replay that is empty."""
    convolutions = [layer for layer in MODELS["resnet50"]().modules() if isinstance(layer, nn.Conv2d)]
    model = nn.Sequential(*(nn.Conv2d(1, 1, one.kernel_size, one.stride, bias=False) for one in convolutions))
    penalty = ok.OrthogonalityPenalty(model, layers="all")
    graph = mock.Mock(replay=lambda: None)
    jobs = {"add_gradients_()": penalty.add_gradients_, "penalty().backward()": lambda: penalty().backward()}
    with mock.patch.multiple(
        _graphs,
        may_replay=lambda _: True,
        _capture=lambda *arguments: (graph, _graphs.evaluate(*arguments, gradient=True)),
    ):
        times = medians(jobs, rounds=21, warm_up=4)
    header("Call", "Outside the graph, ms")
    for name, time in times.items():
        row(name, time)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step", type=int, nargs=2, metavar=("BATCH", "SIDE"), help="time a ResNet-50 step")
    parser.add_argument("--python", action="store_true", help="time the Python around a replay; needs no GPU")
    arguments = parser.parse_args()
    device = arguments.device
    form = "bfloat16, in a CUDA graph" if device.type == "cuda" else "float32"
    print(f"{hardware(device)}, {torch.backends.cpu.get_cpu_capability()}. The direct form is {form}.")
    if arguments.models:
        titles = itertools.chain(*([f"{title}, ms", "Ratio"] for title in forms(device).values()))
        header("Model", "Direct, ms", *titles, "Our peak, MB", "Direct peak, MB")
    for name in arguments.models:
        compare(name, device, arguments.rounds)
    if arguments.step:
        step_overhead(device, *arguments.step, arguments.rounds)
    if arguments.python:
        python_time()


if __name__ == "__main__":
    main()
