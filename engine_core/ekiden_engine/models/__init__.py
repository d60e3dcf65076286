"""Finding, reading and computing models. Reading their files and configs needs no torch."""
