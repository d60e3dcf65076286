"""`python -m ekiden` is the `ekiden` command."""

from ekiden._cli import app

app(prog_name="ekiden")
