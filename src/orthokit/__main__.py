"""``python -m orthokit``."""

from orthokit.cli import run

if __name__ == "__main__":
    run()
