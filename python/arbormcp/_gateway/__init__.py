"""Serves other MCP servers as a part of this one, and supervises them."""
