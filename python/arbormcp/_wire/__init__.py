"""The protocol's types and rules. No I/O and no event loop."""
