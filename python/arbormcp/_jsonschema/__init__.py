"""JSON Schema as plain data: pointers, subschemas, patterns and validation.

Nothing here knows of Python types or of MCP. `arbormcp._schema` builds on it.
"""
