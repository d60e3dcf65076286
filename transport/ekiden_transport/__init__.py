"""What crosses a process boundary: typed messages, their encoding, sockets, and the connection to an engine."""
