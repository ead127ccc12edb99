"""The ``orthokit`` command: argument parsing and printing."""

import ctypes
import gc
import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from orthokit._core.errors import InputError
from orthokit._core.files import log
from orthokit.cli._commands import app

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake gives one message and exit status 2."""
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
        sys.stdout.flush()
    except BrokenPipeError:  # A reader of the results, such as head, has had enough. Messages never raise it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (CycloptsError, InputError, OSError) as error:
        _stop(str(error), error, 2)
    except KeyboardInterrupt as error:
        _stop("Interrupted.", error, 130)
    except (MemoryError, RuntimeError) as error:
        from orthokit._core.hardware import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _stop("Out of memory. Use a smaller --batch-size, --size or model.", error, 1)


def run() -> None:
    """Run the command as a process of its own, whose settings are ours to choose."""
    gc.set_threshold(100_000)  # Importing torch makes a million objects, and no garbage.
    _keep_freed_memory()
    try:
        main()
    finally:
        gc.freeze()  # Nor need they be searched at exit.


def _keep_freed_memory() -> None:
    """glibc gives a step's activations back to the kernel, and the next step pays to fault them in again."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):  # musl has none.
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def _stop(message: str, error: BaseException, status: int) -> None:
    log(f"orthokit: {message}", *getattr(error, "__notes__", ()))
    sys.exit(status)
