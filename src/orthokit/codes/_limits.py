"""The largest set of codes that we build."""

from orthokit._core.errors import InputError

MOST_CHIPS = 2**29  # 2 GiB of float32


def check_size(count: int, length: int) -> None:
    """Refuse a set that is too large, before any of it is allocated."""
    if count * length > MOST_CHIPS:
        raise InputError(
            f"{count:,} codes of length {length:,} need {count * length / 2**28:,.1f} GiB, and the limit is "
            f"{MOST_CHIPS // 2**28} GiB. Ask for fewer or shorter codes."
        )
