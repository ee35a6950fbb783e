"""A server at a URL, over Streamable HTTP."""
