"""The HTTP servers that run the ASGI application, and their workers."""
