"""The HTTP routes, in a folder for each dialect. `routes.py` is the table of them all."""
