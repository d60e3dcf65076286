"""The policies that choose engines for a request: the public `Router`, and the built-in ones."""
