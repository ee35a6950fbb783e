"""Wire rules: no I/O and no event loop."""
