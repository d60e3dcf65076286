"""What a server records about its requests and engines: usage, Prometheus series, the log and the debug trace."""
