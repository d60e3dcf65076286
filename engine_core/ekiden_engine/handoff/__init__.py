"""An engine's part in KV handoffs. It has no sockets, and reads the time from a clock that it is given."""
