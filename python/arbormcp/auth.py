"""Ways to authenticate HTTP callers. Pass them as `HTTPConfig(auth=...)`."""

from typing import TYPE_CHECKING

from arbormcp._auth.keys import APIKey, Authenticator
from arbormcp._auth.oauth import OAuth
from arbormcp._wire.principal import Principal

__all__ = ["APIKey", "Authenticator", "Login", "OAuth", "Principal"]

if TYPE_CHECKING:
    from arbormcp._auth.login.login import Login
else:

    def __getattr__(name):
        """`Login` is loaded only by those who use it."""
        if name != "Login":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from arbormcp._auth.login.login import Login

        return Login
