"""A server at a URL, over Streamable HTTP or the older HTTP+SSE."""
