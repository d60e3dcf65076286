"""OpenAI's APIs: completions, chat, responses, embeddings and models."""
