"""The links that move KV blocks between engines, and the messages that drive them."""
