"""Ways to authenticate HTTP callers. Pass them as `HTTPConfig(auth=...)`."""

from arbormcp._auth.keys import APIKey, Authenticator
from arbormcp._auth.oauth import OAuth
from arbormcp._wire.principal import Principal

__all__ = ["APIKey", "Authenticator", "OAuth", "Principal"]
