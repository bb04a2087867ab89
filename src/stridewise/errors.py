"""The exceptions that Stridewise raises on purpose."""


class Error(Exception):
    """Base of all our errors. The message names the cause and, where there is one, the place."""


class InputError(Error):
    """A file, a program or an argument is not what was expected."""


class UnsupportedError(Error):
    """The program is valid, but our own code cannot run it and no fallback was allowed."""


class VerificationError(Error):
    """The IR breaks one of its own rules, or a rewritten program disagrees with its source."""
