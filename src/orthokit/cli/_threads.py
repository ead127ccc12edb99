"""Leaving to other processes the cores that they keep busy.

Threads wait for each other after every operation, so one that shares its core holds up all the rest.
"""

import os
import time
from typing import Any

_LEAST_SECONDS = 0.5  # A shorter look would mistake a blip for a busy process.


class ThreadBudget:
    """Each call sets torch's threads to the cores that others have left free since the last one."""

    def __init__(self) -> None:
        self._most, self._last = 0, _times()

    def __call__(self, *_: Any) -> None:
        import torch

        self._most, now = self._most or torch.get_num_threads(), _times()
        elapsed, ours, idle = (after - before for after, before in zip(now, self._last, strict=True))
        if elapsed >= _LEAST_SECONDS and "OMP_NUM_THREADS" not in os.environ:
            self._last = now
            torch.set_num_threads(max(1, min(self._most, round((ours + idle) / elapsed))))


def _times() -> tuple[float, float, float]:
    """Return the time, and how much of the cores' has been ours and has been idle."""
    import psutil

    cores = psutil.cpu_times()
    return time.perf_counter(), time.process_time(), cores.idle + getattr(cores, "iowait", 0)
