"""The errors that mark a mistake in what the caller gave."""


class InputError(ValueError):
    """Bad data, an impossible option or an unsuitable model. The message names the cause and the fix."""


class Diverged(InputError):
    """Training made the loss infinite or NaN."""
