"""The HTTP server, and the path from text to tokens and back that it shares with the client library."""
