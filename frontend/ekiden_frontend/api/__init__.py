"""The HTTP routes, a file for each family, and what they share."""
