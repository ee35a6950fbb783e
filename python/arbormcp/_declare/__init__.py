"""From decorated functions to frozen definitions: no I/O and no event loop."""
