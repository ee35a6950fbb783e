"""The HTTP transport, as an ASGI application."""
