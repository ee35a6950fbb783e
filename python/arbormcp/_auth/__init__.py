"""Identifying HTTP callers: by API key, by a function, or by an OAuth access token.

The transport tries the keys, and the tokens that it has seen lately, without waiting.
Only then does it ask each authenticator in turn. `oauth.OAuth` checks the tokens of
another issuer: `issuer` verifies a JWT, or `introspection` asks about an opaque one,
and `claims` decides whether it is for us. `login` is an issuer of our own.
"""
