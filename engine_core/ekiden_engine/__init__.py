"""The engine core: one scheduler, one model and one KV pool, behind a ZeroMQ socket."""
