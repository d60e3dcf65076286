"""Streams that a client can take up again on any frontend, because each event's id says how to make the reply again."""
