"""Side-by-side timing, and the Markdown tables that the benchmarks print."""

import statistics
import time

import torch


def hardware(device="cpu"):
    """Describe what a figure was measured on."""
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name(device) if str(device) != 'cpu' else cpu}, torch {torch.__version__}"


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


def header(*titles):
    """Start a table."""
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    """Print a row of a table."""
    texts = (f"{cell:,.0f}" if isinstance(cell, float) and cell >= 100 else cell for cell in cells)
    print("|", " | ".join(f"{t:.3g}" if isinstance(t, float) else str(t) for t in texts), "|", flush=True)
