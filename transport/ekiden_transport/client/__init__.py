"""The caller's end of a connection to one engine, as asyncio streams of tokens."""
