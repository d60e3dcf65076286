"""vLLM's own routes and fields: tokens in and out, tokenizing, and its way of asking for a handoff."""
