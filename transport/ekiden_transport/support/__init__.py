"""Small helpers that more than one package needs. They are here because this package is below all the others."""
