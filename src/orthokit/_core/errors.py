"""The errors that mark a mistake in what the caller gave."""


class InputError(ValueError):
    """Bad data, an impossible option or an unsuitable model. The message names the cause and the fix."""


class Diverged(InputError):
    """Training made the loss infinite or NaN."""


class Damaged(InputError):
    """A file that we stored is no longer as it was written."""

    def __init__(self, path: object, advice: str = "Copy it again.") -> None:
        super().__init__(f"{path} is damaged. {advice}")
