"""The ``orthokit`` command: argument parsing and printing."""

import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from orthokit.cli._commands import app
from orthokit.errors import InputError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake gives one message and exit status 2."""
    try:
        app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as head has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (CycloptsError, InputError, OSError) as error:
        print(f"orthokit: {error}", file=sys.stderr)
        sys.exit(2)
