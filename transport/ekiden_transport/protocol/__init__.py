"""The messages between clients and engines and among engines: their types, their encoding and their limits."""
