"""The `ekiden` command: its flags and help, and the subcommands that talk to a running server."""

from ekiden._cli.commands import app

__all__ = ["app"]
