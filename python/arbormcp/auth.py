"""Ways to authenticate HTTP callers, and the accounts that they connect.

Pass an authenticator as `HTTPConfig(auth=...)`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from arbormcp._auth.keys import APIKey, Authenticator
from arbormcp._auth.oauth import OAuth
from arbormcp._wire.principal import Principal

__all__ = [
    "APIKey",
    "Authenticator",
    "CallerLogin",
    "CallerSecret",
    "Login",
    "OAuth",
    "Principal",
]

_LOADED_WHEN_USED = {
    "CallerLogin": "arbormcp._accounts.credentials",
    "CallerSecret": "arbormcp._accounts.credentials",
    "Login": "arbormcp._auth.login.login",
}

if TYPE_CHECKING:
    from arbormcp._accounts.credentials import CallerLogin, CallerSecret
    from arbormcp._auth.login.login import Login
else:

    def __getattr__(name):
        if name not in _LOADED_WHEN_USED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LOADED_WHEN_USED[name]), name)
