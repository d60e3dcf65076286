"""The tokenizer's files, its vocabulary and grammars. They are here because both frontend and engine read them."""
