"""``python -m orthokit``."""

from orthokit.cli import main

if __name__ == "__main__":
    main()
