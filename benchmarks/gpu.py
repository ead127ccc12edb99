"""Every figure that needs one GPU, the most important first.

python benchmarks/gpu_data.py data         where there is a network; then copy the folder
python benchmarks/gpu.py --data data       on the GPU
python benchmarks/gpu.py --rehearse        every command at a tiny size, on any machine

A part is stopped after eight minutes. Its output goes to OUT/report.md as it comes. Repeating the command
skips the parts that finished, and the long studies continue from their last run.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gpu_data
import torch
from timing import hardware

ROOT = Path(__file__).resolve().parents[1]
LONGEST_PART = 8 * 60


class Part(NamedTuple):
    """Arguments to Python: those always given, then those of a real run or those of a rehearsal."""

    command: str
    real: str = ""
    tiny: str = ""


def paper(experiment, only, data):
    command = f"-m orthokit reproduce {experiment} --only {only} --data {data}={{{data}}} --seeds 1"
    return Part(f"{command} --out {{out}}", "--scale paper", "--scale smoke")


PENALTY, RACE = "benchmarks/penalty_speed.py --device {device}", "benchmarks/time_to_accuracy.py"
GPU_TESTS = "tests/core/test_cuda_graph.py tests/penalties/test_loops.py tests/training/test_step.py"
PARTS = {
    "tests": Part(
        f"-m pytest -q -n0 {GPU_TESTS} tests/constraints/test_constraint_at_scale.py", tiny="-k capture"
    ),
    "penalty": Part(
        PENALTY,
        "--models resnet18 resnet50 --step 256 224 --rounds 21",
        "--models toy --step 2 32 --rounds 1",
    ),
    "airbench": Part(f"{RACE} airbench --data {{cifar10}} {{script}}"),
    "certified": Part(
        "benchmarks/certified_accuracy.py train --data {cifar10} --radius 36/255 --log {out}/certified.jsonl",
        tiny="--epochs 1 --width 0.125",
    ),
    "few-labels": Part(
        "benchmarks/default_recipe.py --log {out}/runs.jsonl --against sgd",
        "--data {cifar100},share=0.1,flip=true",
        "--data {cifar100},share=0.5,flip=true,epochs=1,width=0.125",
    ),
    "run-tests": Part("-m pytest -q -n0 tests/runs/test_train.py tests/inference", tiny="--collect-only -q"),
    "penalty-models": Part(PENALTY, "--rounds 11", "--models toy --rounds 1"),
    # Its peer comes from ``pip install --no-deps orthogonium``.
    "constraint": Part("benchmarks/constraint_speed.py --device {device}", tiny="--channels 8"),
    "resnet": Part(f"{RACE} resnet --data {{cifar10}}", "--epochs 11 24", "--epochs 1 2"),
    "ocl": paper("ocl-accuracy", "cifar10", "cifar10"),
    "ocnn": paper("ocnn-accuracy", "10% 100%", "cifar100"),
    "sup-walsh": paper("sup-walsh-accuracy", "mnist", "mnist"),
}


def run(arguments, report, seconds):
    """Run Python with its output in the report, and return how it ended."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path},
        stdout=report,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as child:
        try:
            return "failed" if child.wait(seconds) else "finished"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if child.poll() is None:  # With its own children, which would keep the GPU busy.
                os.killpg(child.pid, signal.SIGKILL)


def attempt(name, options, work, seconds):
    """Run a part if its data is there, and return how it ended."""
    part = PARTS[name]
    template = f"{part.command} {part.tiny if options.rehearse else part.real}"
    needed = [one for one in gpu_data.SETS if f"{{{one}}}" in template]
    paths = {one: gpu_data.locate(options.data, one, work) for one in needed}
    if missing := [one for one, path in paths.items() if path is None]:
        return f"needs {missing[0]} in {options.data}"
    words = {key: shlex.quote(str(path)) for key, path in (paths | {"out": options.out}).items()}
    script = shlex.join(["--script", str(options.airbench.resolve())]) if options.airbench else ""
    command = template.format(device=options.device, script=script, **words).strip()
    with (options.out / "report.md").open("a") as report:
        print(f"\n## {name}\n\n{hardware(options.device)}: `python {command}`\n", file=report, flush=True)
        start, status = time.monotonic(), run(shlex.split(command), report, seconds)
        print(f"\n{status.capitalize()} after {time.monotonic() - start:.0f} s.", file=report)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder from gpu_data.py")
    parser.add_argument("--out", type=Path, help="runs/gpu, or runs/gpu-rehearsal")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="for all the parts together")
    parser.add_argument("--airbench", type=Path, help="airbench94_muon.py from KellerJordan/cifar10-airbench")
    parser.add_argument(
        "--rehearse", action="store_true", help="check the commands; the figures mean nothing"
    )
    options = parser.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.device == "cpu" and not options.rehearse:
        parser.error("There is no GPU. Pass --rehearse to check the commands on the CPU.")
    options.out = (options.out or Path("runs", "gpu-rehearsal" if options.rehearse else "gpu")).resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    record = options.out / ("rehearsal.json" if options.rehearse else "status.json")
    statuses = json.loads(record.read_text()) if record.exists() else {}
    with tempfile.TemporaryDirectory() as work:
        options.data = Path(work) if options.rehearse else options.data.resolve()
        if options.rehearse:
            gpu_data.save_stand_ins(options.data)
        deadline = time.monotonic() + 60 * options.minutes
        for name in options.only:
            if statuses.get(name) != "finished":
                left = min(LONGEST_PART, deadline - time.monotonic())
                statuses[name] = attempt(name, options, Path(work), left) if left > 0 else "not started"
                record.write_text(json.dumps(statuses, indent=1))
            print(f"{name}: {statuses[name]}", flush=True)
    print(f"The results are in {options.out / 'report.md'}.")
    return any(statuses[name] != "finished" for name in options.only)


if __name__ == "__main__":
    sys.exit(main())
