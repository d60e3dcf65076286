"""Chooses engines for each request, and runs its handoff. It knows nothing of the HTTP routes that it serves."""
