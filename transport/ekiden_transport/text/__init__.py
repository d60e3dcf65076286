"""Not transport: the tokenizer's files, its vocabulary and grammars, which the frontend and the engine both read."""
