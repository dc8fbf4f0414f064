"""The `lorabake` command, for programs that call it in their own process."""

from lorabake._cli.main import main

__all__ = ["main"]
