"""Every public function and command, on a usual input and on one ten times as large, beside a baseline.

No input here was used in tuning. Memory is the rise in the process's peak, from Linux's /proc.
"""

import argparse
import copy
import ctypes
import functools
import math
import tempfile
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.signal
import scipy.sparse.linalg
import sdr
import torch
from penalty_speed import direct
from photos import write_photos
from sklearn.cluster import KMeans
from sklearn.metrics import calinski_harabasz_score
from sklearn.neighbors import NearestNeighbors
from timing import hardware, header, medians, memory, process, row, seconds
from torch import nn

import orthokit as ok
from orthokit import analysis, codes, init, report
from orthokit.data import PixelFormat, to_pixels

CLASSES = 12
QUIET = {"progress": False, "device": "cpu"}


def network(width):
    layers = [nn.Conv2d(3, width, 5, 2), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def images(count):
    labels = torch.arange(count) % CLASSES
    return torch.rand(count, 3, 24, 24) * 0.7 + labels[:, None, None, None] / 40, labels


def backward(value):
    return lambda: value().backward()


def code_cases(n):
    """Lengths come in steps, so the larger sets have 8 to 16 times the entries."""
    big = n > 1
    k, g, order = 10 + 2 * big, 7 + 2 * big, 512 * 4**big
    yield (
        "kasami",
        lambda: codes.kasami(k),
        "sdr",
        lambda: [sdr.kasami_code(2**k - 1, i - 1) for i in range(2 ** (k // 2))],
    )
    yield (
        "gold",
        lambda: codes.gold(g),
        "sdr",
        lambda: [sdr.gold_code(2**g - 1, i) for i in range(-2, 2**g - 1)],
    )
    yield (
        "m_sequence",
        lambda: codes.m_sequence(15 + 3 * big),
        "SciPy",
        lambda: scipy.signal.max_len_seq(15 + 3 * big),
    )
    yield "barker", lambda: codes.barker(13), "sdr", lambda: sdr.barker_code(13)
    yield (
        "zadoff_chu",
        lambda: codes.zadoff_chu(5000 * n + 3, 1),
        "sdr",
        lambda: sdr.zadoff_chu_sequence(5000 * n + 3, 1),
    )
    yield "hadamard", lambda: codes.hadamard(order), "SciPy", lambda: scipy.linalg.hadamard(order)
    yield "walsh", lambda: codes.walsh(order), "SciPy's hadamard", lambda: scipy.linalg.hadamard(order)
    yield "simplex", lambda: codes.simplex(order), "SciPy's helmert", lambda: scipy.linalg.helmert(order)
    yield "codebook", lambda: ok.codebook(700 * n, 384), "random codes", lambda: torch.randn(700 * n, 384)


def head_cases(n):
    features, labels = torch.randn(96, 640), torch.randint(300 * n, (96,))
    code, osl, linear = ok.CodeHead(640, 300 * n), ok.OSLHead(3200, 300 * n), nn.Linear(640, 300 * n)
    criterion, entropy, wide = ok.CodeLoss(code), nn.functional.cross_entropy, features.repeat(1, 5)
    yield (
        "CodeHead, CodeLoss",
        backward(lambda: criterion(code(features), labels)),
        "Linear, cross-entropy",
        backward(lambda: entropy(linear(features), labels)),
    )
    full = nn.Linear(3200, 300 * n)
    yield "OSLHead", backward(lambda: osl(wide).sum()), "Linear", backward(lambda: full(wide).sum())
    model, example = network(round(100 * n**0.5)), images(2)[0]
    fresh = functools.partial(copy.deepcopy, model)
    yield (
        "attach_code_head",
        lambda: ok.attach_code_head(fresh(), CLASSES, example),
        "a copy and a pass",
        lambda: fresh()(example),
    )
    yield (
        "attach_osl_head",
        lambda: ok.attach_osl_head(fresh(), CLASSES, example),
        "a copy and a pass",
        lambda: fresh()(example),
    )
    yield (
        "CodeEnsemble",
        lambda: ok.CodeEnsemble([fresh(), fresh()], CLASSES, example),
        "a copy and a pass",
        lambda: fresh()(example),
    )
    yield (
        "to_linear",
        functools.partial(ok.to_linear, ok.attach_code_head(fresh(), CLASSES, example)),
        "a copy",
        fresh,
    )


def layer_cases(n):
    wide = nn.Conv2d(width := round(50 * n**0.5), width, 3)
    yield (
        "orthogonality_error",
        backward(lambda: ok.orthogonality_error(wide)),
        "conv(K, K)",
        backward(lambda: direct(wide)),
    )
    yield (
        "OrthogonalityPenalty",
        backward(ok.OrthogonalityPenalty(wide)),
        "conv(K, K)",
        backward(lambda: direct(wide)),
    )
    yield (
        "orthogonal_",
        lambda: init.orthogonal_(wide),
        "nn.init.orthogonal_",
        lambda: nn.init.orthogonal_(wide.weight),
    )
    layer, side = nn.Conv2d(24, 40, 3, padding=1, bias=False).requires_grad_(False), round(20 * n**0.5)
    yield (
        "singular_values",
        lambda: ok.singular_values(layer, side),
        "NumPy's FFT and SVD",
        lambda: np.linalg.svd(np.fft.fft2(layer.weight.numpy(), (side, side)).T, compute_uv=False),
    )

    def gram(vector):
        return nn.functional.conv_transpose2d(
            layer(torch.tensor(vector).float().view(24, side, side)), layer.weight, padding=1
        ).numpy()

    operator = scipy.sparse.linalg.LinearOperator((24 * side**2,) * 2, gram, dtype=np.float32)
    yield (
        "operator_norm",
        lambda: ok.operator_norm(layer, side),
        "ARPACK",
        lambda: scipy.sparse.linalg.eigsh(operator, 1, tol=1e-3),
    )
    small = round(5 * n**0.25)
    yield (
        "dense_matrix",
        lambda: ok.dense_matrix(layer, small),
        "torch.func.jacfwd",
        lambda: torch.func.jacfwd(layer)(torch.zeros(24, small, small)),
    )


def data_cases(n):
    model, (inputs, labels) = network(40), (data := images(400 * n))
    once = "a pass over the data", torch.no_grad()(lambda: [model(batch) for batch in inputs.split(200)])
    for start in (init.from_data_, init.fit_head_, init.lsuv_):
        yield start.__name__, functools.partial(start, copy.deepcopy(model), data), *once
    steps = backward(lambda: model(inputs[:CLASSES]).sum())
    yield (
        "sup_walsh_",
        lambda: init.sup_walsh_(copy.deepcopy(model), data, steps=30 * n, progress=False),
        "as many gradients",
        lambda: [steps() for _ in range(30 * n)],
    )
    yield "survey", lambda: analysis.survey(model, data), *once
    yield "inspect", lambda: ok.inspect(model, data=data), *once
    masks = torch.rand(len(inputs), 5, 24, 24) < 0.1
    yield "dissect", lambda: analysis.dissect(model, "2", (inputs, masks)), *once
    few, own = inputs[: 4 * n], model(inputs[: 4 * n]).argmax(1)
    yield (
        "simba",
        lambda: analysis.simba(model, few, own, step=1e-4, queries=50),
        "a pass for each query",
        torch.no_grad()(lambda: [model(one) for one in few.repeat(50, 1, 1, 1).split(1)]),
    )
    yield (
        "channel_correlations",
        lambda: analysis.channel_correlations(model, "2", few),
        "as many gradients",
        lambda: [model(few).sum().backward() for _ in range(40)],
    )
    features = inputs.flatten(1)[:, :300].contiguous()
    yield (
        "class_separation",
        lambda: analysis.class_separation(features, labels),
        "scikit-learn's variance ratio",
        lambda: calinski_harabasz_score(features, labels),
    )
    yield (
        "retrieval",
        lambda: analysis.retrieval(features, labels),
        "scikit-learn",
        lambda: (NearestNeighbors(metric="cosine").fit(features).kneighbors(), KMeans(CLASSES).fit(features)),
    )
    other = features.flip(1) ** 2
    yield (
        "frechet_distance",
        lambda: analysis.frechet_distance(features, other),
        "SciPy's sqrtm",
        lambda: scipy.linalg.sqrtm(np.cov(features.numpy().T) @ np.cov(other.numpy().T)),
    )


def robust_cases(n):
    """Widths grow by the root of n, so that the weights grow by n."""
    width, (inputs, labels) = 2 * round(20 * n**0.5), images(60 * n)
    layer, batch = init.orthogonal_(nn.Conv2d(width, width, 3, padding=1)), torch.randn(16, width, 11, 11)
    model = init.orthogonal_(
        nn.Sequential(nn.Conv2d(3, 40, 4, 4), ok.nn.MaxMin(), nn.Flatten(), nn.Linear(1440, CLASSES))
    )
    one_pass = "a pass over the data", torch.no_grad()(lambda: model(inputs))
    layer_step = "the layer's gradient", backward(lambda: layer(batch).square().mean())
    layer_step[1]()
    constraint, normed = ok.OrthogonalConstraint(layer), ok.spectral_norm(copy.deepcopy(layer), (11, 11))
    torchs = nn.utils.parametrizations.spectral_norm(copy.deepcopy(layer))
    moved, criterion = copy.deepcopy(layer), ok.CertifiedLoss(model, 0.3)
    moved.weight.data += 0.3 * moved.weight.std() * torch.randn_like(moved.weight)
    muon, adamw = ok.Muon(moved.parameters(), 1e-9), torch.optim.AdamW(moved.parameters(), 1e-9)
    moved(batch).square().mean().backward()
    yield "Muon", muon.step, "AdamW", adamw.step
    yield "OrthogonalConstraint", constraint.step, *layer_step
    yield "orthogonalize_", lambda: ok.orthogonalize_(copy.deepcopy(moved)), *layer_step
    yield (
        "spectral_norm",
        backward(lambda: normed(batch).sum()),
        "torch's",
        backward(lambda: torchs(batch).sum()),
    )
    yield (
        "norm_bound",
        lambda: ok.norm_bound(moved, (11, 11)),
        "operator_norm",
        lambda: ok.operator_norm(moved, (11, 11)),
    )
    wide = network(width)
    yield (
        "lipschitz_bound",
        lambda: ok.lipschitz_bound(wide, inputs[:1]),
        "inspect, with no bound",
        lambda: ok.inspect(wide, inputs[:1], bound=False),
    )
    yield "certify", lambda: ok.certify(model, inputs), *one_pass
    plain = backward(lambda: nn.functional.cross_entropy(model(inputs), labels))
    yield "CertifiedLoss", backward(lambda: criterion(model(inputs), labels)), "cross-entropy", plain
    yield (
        "pgd_attack",
        lambda: analysis.pgd_attack(model, inputs, labels, 0.01, steps=5, restarts=1),
        "as many input gradients",
        lambda: [
            torch.autograd.grad(model(x := inputs.clone().requires_grad_()).sum(), x) for _ in range(10)
        ],
    )


def plot_cases(n):
    labels, names = torch.arange(4000 * n) % (40 * n), [f"class {number}" for number in range(40 * n)]
    guesses, latents, layers = (
        labels.roll(1),
        torch.randn(len(labels), 64),
        ok.inspect(network(40), 24).layers,
    )
    history = [{"epoch": epoch, "loss": 1 / epoch, "validation_accuracy": 0.5} for epoch in range(1, 20 * n)]
    plots = {
        report.plot_confusion: (labels, guesses, names),
        report.plot_class_accuracy: (labels, guesses, names),
        report.plot_latent_map: (latents, labels, names),
        report.plot_code_correlations: (latents[: 40 * n], names),
        report.plot_mean_latents: (latents[: 40 * n], None, names),
        report.plot_margins: (latents[:, 0].tanh(),),
        report.plot_curves: (history,),
        report.plot_differences: (dict.fromkeys(names[: 3 * n], (1, 2)),),
        report.plot_spectra: ({"": layers * n},),
        report.plot_redundancy: ({"": latents[: round(20 * n**0.5)].corrcoef()},),
    }
    line = {"": {"": ([0, 1], [0, 1])}}
    for plot, arguments in plots.items():
        yield (
            plot.__name__,
            lambda plot=plot, arguments=arguments: report.png(plot(*arguments)),
            "one line",
            lambda: report.png(report.plot_lines(line, "")),
        )


def run_cases(n, work):
    """The commands, and the functions behind them. folder_speed.py has the peers of train and predict."""
    folder, run = write_photos(work / f"small-{n}", 300 * n, (120, 90)), work / f"run-{n}"
    small = {"size": 24, "epochs": 2, "overwrite": True}
    flags = ["--size", 24, "--epochs", 2, "--overwrite", "--no-progress"]
    decode = "decoding the files", lambda: to_pixels(sorted(folder.glob("*/*")), PixelFormat(24, 24, 3))
    yield "train", lambda: ok.train(folder, out=run, **small, **QUIET), *decode
    yield "load, predict", lambda: ok.predict(run, folder), *decode
    yield "evaluate", lambda: ok.evaluate(run, folder), *decode
    yield "embed", lambda: ok.load(run).embed(folder), *decode
    files, description = sorted(folder.glob("*/*")), {"shape": ["batch", 3, 24, 24], "scale": "0 to 1"}
    yield "export_input", lambda: ok.export_input(files, description), *decode
    own, kept = network(40), {"overwrite": True, "report": False, **QUIET}
    frozen = ok.train(folder, out=work / f"frozen-{n}", model=own, pretrained=True, size=24, **kept)
    more = write_photos(work / "more", 40, (120, 90))
    yield (
        "update, with 40 images",
        lambda: ok.update(frozen, more, out=work / "updated", model=own, **kept),
        *decode,
    )
    commands = {
        "train": [folder, "--out", run, *flags],
        "train --certify": [folder, "--certify", 0.2, "--out", work / "certified", *flags],
        "update": [
            run,
            write_photos(work / f"new-{n}", 300 * n + 1, (120, 90)),
            "--out",
            work / "updated",
            *flags[2:],
        ],
        "predict": [run, folder],
        "evaluate": [run, folder],
        "export": [run, work / "model.onnx", "--overwrite"],
        "inspect": [run, "--data", folder, "--out", work / "page.html", "--overwrite"],
        "codes": ["--classes", 700 * n],
        "compare": [
            folder,
            "--out",
            work / "compare",
            "--size",
            8,
            "--width",
            0.06,
            "--seeds",
            2,
            *flags[2:],
        ],
        "reproduce": ["ocl-beta", "--scale", "smoke", "--epochs", n, "--out", work / f"papers-{n}"],
    }
    for name, arguments in commands.items():
        yield (
            f"orthokit {name}",
            ["-m", "orthokit", name.split()[0], *arguments],
            "importing torch",
            ["-c", "import torch"],
        )


def measure(job):
    """Return a job's milliseconds and megabytes. A list is the arguments of a new process."""
    if isinstance(job, list):
        took, peak, _ = process(*job)
        return 1000 * took, peak

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, first = memory("VmRSS"), seconds(job)
    peak = max(0, memory("VmHWM") - before)
    return 1000 * first if first > 5 else medians({"": job}, rounds=3, warm_up=1, least=0.02)[""], peak


def start_up():
    three_lines = (
        "import time, torch; start = time.perf_counter(); import orthokit as ok; "
        "ok.attach_code_head, ok.init.from_data_, ok.CodeLoss, ok.OrthogonalityPenalty; "
        "print(time.perf_counter() - start)"
    )
    header("Start-up, median of five", "Seconds")
    row("orthokit --help", np.median([process("-m", "orthokit", "--help")[0] for _ in range(5)]))
    row(
        "The three lines' imports, after torch's",
        np.median([float(process("-c", three_lines)[2]) for _ in range(5)]),
    )


def main():
    with tempfile.TemporaryDirectory() as work:
        groups = {
            "codes": code_cases,
            "heads": head_cases,
            "layers": layer_cases,
            "data": data_cases,
            "robust": robust_cases,
            "plots": plot_cases,
            "runs": functools.partial(run_cases, work=Path(work)),
        }
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
        chosen = parser.parse_args().only
        torch.manual_seed(0)
        print(hardware())
        header(
            "Function", "Baseline", "ms", "Baseline, ms", "At 10×, ms", "Baseline at 10×, ms", "At 10×, MB"
        )
        for group in chosen:
            for usual, large in zip(groups[group](1), groups[group](10), strict=True):
                figures = [measure(case[index]) for case in (usual, large) for index in (1, 3)]
                row(f"`{usual[0]}`", usual[2], *(took for took, _ in figures), math.ceil(figures[2][1]))
    if "runs" in chosen:
        start_up()


if __name__ == "__main__":
    main()
