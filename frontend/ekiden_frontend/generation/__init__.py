"""The pipeline from a caller's prompt to an engine's request, and from tokens back to text. It knows no HTTP."""
