"""Reads the markup in a reply as it arrives. `text/reply_parser.py` puts these parts together."""
