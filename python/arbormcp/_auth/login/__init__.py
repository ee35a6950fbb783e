"""A small authorization server that sends people on to their identity provider."""
