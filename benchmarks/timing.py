"""Side-by-side timing, and the Markdown tables that the benchmarks print."""

import os
import statistics
import subprocess
import sys
import time

import torch

from orthokit.hardware import describe


def hardware(device="cpu"):
    """Describe what a figure was measured on."""
    return describe(torch.device(device))


def medians(jobs, rounds=5, warm_up=2, least=0.05):
    """Return each job's median time in milliseconds. The jobs take turns, so that drift hits all alike."""
    repeats = {}
    for name, job in jobs.items():
        warm = [seconds(job) for _ in range(warm_up)]
        repeats[name] = max(1, int(least / warm[-1]))
    times = [{name: seconds(job, repeats[name]) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: 1000 * statistics.median(one[name] for one in times) for name in jobs}


def seconds(job, repeats=1):
    """Return the mean time of a job, including any work that it queues on a GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    wait()
    return (time.perf_counter() - start) / repeats


def process(*arguments, **settings):
    """Run Python in a new process. Return its seconds, its peak megabytes and what it printed."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **settings
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1e3, output


def header(*titles):
    """Start a table."""
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    """Print a row of a table."""
    texts = (f"{cell:,.0f}" if isinstance(cell, float) and cell >= 100 else cell for cell in cells)
    print("|", " | ".join(f"{t:.3g}" if isinstance(t, float) else str(t) for t in texts), "|", flush=True)
