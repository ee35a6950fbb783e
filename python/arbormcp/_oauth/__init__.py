"""OAuth in the role of a client, for all that ask an authorization server for things.

`_client.oauth` signs in to MCP servers with it. `_auth` uses it to read an issuer's
keys, to introspect tokens, and to sign people in at their identity provider.
"""
