"""Side-by-side timing, and the Markdown tables that the benchmarks print."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from orthokit._core.hardware import describe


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


def process(*arguments):
    """Run Python in a new process. Return its seconds, its peak megabytes on Linux, and its output."""
    start, peak = time.perf_counter(), 0.0
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output) as child:
            # The peak that the kernel reports at exit would include this process's own.
            while child.poll() is None:
                peak = max(peak, memory("VmHWM", child.pid))
                time.sleep(0.01)
        if child.returncode:
            raise SystemExit(f"{arguments} failed.")
        output.seek(0)
        return time.perf_counter() - start, peak, output.read()


def memory(kind, pid="self"):
    """Return one of a process's memory figures in megabytes, or 0 if the system does not tell."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split(kind + ":")[1].split()[0]) * 1024 / 1e6
    return 0.0


def header(*titles):
    """Start a table."""
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    """Print a row of a table."""
    texts = (f"{cell:,.0f}" if isinstance(cell, float) and cell >= 100 else cell for cell in cells)
    print("|", " | ".join(f"{t:.3g}" if isinstance(t, float) else str(t) for t in texts), "|", flush=True)
