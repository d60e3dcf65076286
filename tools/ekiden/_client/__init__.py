"""The client library, which talks to one engine over ZeroMQ."""
