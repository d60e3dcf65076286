"""Learns what a chat template can write, and fits conversations to it."""
