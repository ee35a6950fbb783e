"""Serves a folder of Agent Skills (`io.modelcontextprotocol/skills`)."""
