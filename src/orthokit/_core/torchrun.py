"""What ``torchrun`` tells a process of its place. This needs no torch."""

import os


def launched_ranks() -> tuple[int, int]:
    """Return this process's rank and the world size, which are 0 and 1 without ``torchrun``."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
