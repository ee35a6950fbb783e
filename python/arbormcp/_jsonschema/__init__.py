"""JSON Schema as plain data: pointers, subschemas, equality and validation.

Nothing here knows of Python types or of MCP. `arbormcp._schema` builds on it.
"""
