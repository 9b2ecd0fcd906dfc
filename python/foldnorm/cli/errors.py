"""Errors that the command line reports in one line."""


class UsageError(Exception):
    """A command was asked for something that it cannot do."""


class OutputLost(BaseException):
    """A standard stream cannot be written. Like SystemExit, it passes `except Exception`."""
