"""The engines behind one frontend, their health, and how a request outlives any one of them."""
