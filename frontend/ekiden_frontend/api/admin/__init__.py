"""The routes for operators: health, metrics, aborts and the fleet's engines."""
