"""Refusing with a command for each reading. Every command is tried before it is offered."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from orthokit._core.errors import InputError, some
from orthokit.data.readers._source import Source
from orthokit.data.readers.files import Doubt, Request

_MOST_TRIED = 24


def read_or_offer(read: Callable[[Request], Source], request: Request) -> Source:
    """Return what was asked for, or refuse with the commands that would settle the doubt."""
    try:
        return read(request)
    except Doubt as doubt:
        raise InputError("\n  ".join([str(doubt), *_offers(doubt, read, request)])) from None


def _offers(doubt: Doubt, read: Callable[[Request], Source], request: Request) -> list[str]:
    """A reading that meets another doubt is replaced by the readings of that one."""
    waiting = deque(_attempts(doubt, request))
    lines, tried, results = [], {request}, set[int]()
    while waiting and len(tried) <= _MOST_TRIED:
        meaning, attempt, is_plausible = waiting.popleft()
        is_last_resort = not is_plausible and meaning not in doubt.ways_round
        if attempt in tried or (is_last_resort and results):
            continue
        tried.add(attempt)
        try:
            source = read(attempt)
        except InputError as error:
            if isinstance(error, Doubt) and (error.readings or not is_plausible):
                waiting.extend(
                    (f"{meaning}, and {more[0].lower()}{more[1:]}", deeper, is_plausible)
                    for more, deeper, is_reading in _attempts(error, attempt)
                    if is_reading or not is_plausible
                )
            elif is_plausible:  # It may be the right one, with a fault of its own to correct.
                cause = " ".join(map(str.strip, str(error).splitlines()[:2]))
                lines.append(f"{meaning}: not as it stands. {cause}")
            continue
        parts = ((name, *part.images, part.labels.tobytes()) for name, part in source.parts.items())
        if len(source.classes) > 1 and (result := hash((*source.classes, *parts))) not in results:
            results.add(result)
            sizes = ", ".join(f"{len(part.images):,} {name}" for name, part in source.parts.items())
            lines.append(f"{meaning} ({some(source.classes)}; {sizes}): {attempt.command}")
    if waiting:
        lines.append("There are other readings. Choose with --labels, --images, --split-column or --exclude.")
    return lines


def _attempts(doubt: Doubt, request: Request) -> Iterator[tuple[str, Request, bool]]:
    for meaning, options in {**doubt.readings, **doubt.ways_round}.items():
        yield meaning, replace(request, **options), meaning in doubt.readings
