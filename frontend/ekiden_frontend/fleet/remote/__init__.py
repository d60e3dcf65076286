"""Engines behind other HTTP servers, which `ekiden router` uses as it would its own."""
