"""Not transport: small helpers that more than one package needs, and this is the package below them all."""
