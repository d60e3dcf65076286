"""Helper processes, for the work on a client's input whose cost is not known until it is tried."""
