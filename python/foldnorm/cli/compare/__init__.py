"""`foldnorm compare`: judges and times a `ModelNew`, or a patched `Model`, against `Model`."""

from foldnorm.cli.compare.command import add_arguments, run

__all__ = ["add_arguments", "run"]
