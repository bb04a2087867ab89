"""The command line."""

from stridewise.cli.commands import main

__all__ = ["main"]
