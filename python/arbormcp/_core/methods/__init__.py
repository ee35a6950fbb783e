"""Serving each of the protocol's methods."""
