"""Starts, supervises and stops the parts of a server. It knows nothing of the protocol."""
