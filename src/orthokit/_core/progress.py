"""The progress bar of long jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(title: str, total: int, *, show: bool) -> Iterator[Callable[..., None]]:
    """Draw a bar on standard error, and yield the function that advances it, by one unless told."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    visible = show and (console.is_terminal or console.is_jupyter)
    with Progress(
        console=console, disable=not visible, transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count=1: bar.advance(task, count)
