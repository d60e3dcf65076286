"""Finding, reading and computing models. Only `decoder`, `rope` and `weights` need torch."""
