"""The time to make codes, beside the sdr package, and what a code head adds to a training step."""

import functools
import subprocess
import sys

import sdr
import torch
import torchvision
from timing import hardware, header, medians, row

import orthokit as ok

FRESH_PROCESS = """
import sys, time, torch, orthokit as ok
count, length = map(int, sys.argv[1:])
start = time.perf_counter()
codes = ok.codebook(count, length)
took = time.perf_counter() - start
# Linux only. getrusage would report the parent's peak.
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
print(took, peak, ok.codes.quality(codes, sample=1000).largest_cosine)
"""


def codebooks():
    header("Classes", "Length", "Family", "First call, s", "Process peak, MB", "Largest cosine")
    for count, length in [(100, 192), (1000, 512), (1000, 999), (1000, 300), (1000, 48), (100_000, 512)]:
        output = subprocess.check_output([sys.executable, "-c", FRESH_PROCESS, str(count), str(length)])
        row(count, length, ok.codes.choose_family(count, length), *map(float, output.split()))


def whole_sets():
    header("Set", "sdr, ms", "Ours, ms", "Ratio")
    for name, degree, count in [("kasami", 8, 16), ("kasami", 12, 64), ("gold", 7, 129), ("gold", 9, 513)]:
        one, first = getattr(sdr, f"{name}_code"), -1 if name == "kasami" else -2
        calls = [functools.partial(one, 2**degree - 1, index) for index in range(first, first + count)]
        ours = functools.partial(getattr(ok.codes, name), degree)
        times = medians(
            {"sdr": lambda calls=calls: [call() for call in calls], "ours": ours}, rounds=3, warm_up=1
        )
        row(f"{name}({degree})", *times.values(), times["sdr"] / times["ours"])


def head_overhead():
    """Time the heads alone, as a whole step varies by more than they differ."""
    header("Classes", "ResNet-18 step, ms", "Linear head and loss, ms", "Code head and loss, ms", "Added")
    for classes in (10, 1000):
        model, head = torchvision.models.resnet18(num_classes=classes), ok.CodeHead(512, classes)
        images, labels = torch.randn(16, 3, 224, 224), torch.randint(classes, (16,))
        features, entropy = torch.randn(16, 512, requires_grad=True), torch.nn.CrossEntropyLoss()
        cases = {"step": (model, entropy, images), "linear": (model.fc, entropy, features)}
        cases["code"] = head, ok.CodeLoss(head), features
        times = medians({name: functools.partial(backward, *case, labels) for name, case in cases.items()})
        row(classes, *times.values(), f"{(times['code'] - times['linear']) / times['step']:.2%}")


def backward(model, criterion, inputs, labels):
    criterion(model(inputs), labels).backward()


if __name__ == "__main__":
    print(hardware())
    codebooks()
    whole_sets()
    head_overhead()
