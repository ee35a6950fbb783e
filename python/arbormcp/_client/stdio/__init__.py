"""A server in a child process."""
