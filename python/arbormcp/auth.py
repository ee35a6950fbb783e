"""Ways to authenticate HTTP callers. Pass them as `HTTPConfig(auth=...)`."""

from arbormcp._auth.keys import APIKey, Authenticator, OAuth, Principal

__all__ = ["APIKey", "Authenticator", "OAuth", "Principal"]
