"""MCP Apps (`io.modelcontextprotocol/ui`): pages that a host shows for a tool."""
