"""The exception for errors that a user can correct."""


class OneshotError(ValueError):
    """Invalid input, settings or files. The message names the value, its origin and how to correct it."""


class OneshotWarning(UserWarning):
    """A condition that does not stop the job, but that the user must know about to trust its result."""
