from ekiden._cli import app

app(prog_name="ekiden")
