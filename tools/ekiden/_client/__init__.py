"""The client library, which talks to engines over ZeroMQ."""
