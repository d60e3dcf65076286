"""Starts engines and a frontend as `serve`, `engine` and `router` ask, and replaces the processes that die."""
