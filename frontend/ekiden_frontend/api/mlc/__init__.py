"""MLC LLM's routes: the three verbs of a handoff, and debugging."""
