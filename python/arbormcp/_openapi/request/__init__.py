"""From the arguments of a call to an HTTP request."""
