"""The settings of the HTTP transport. Importing them loads no HTTP code."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from arbormcp._support.settings import from_env, is_set, resolve
from arbormcp._wire.errors import StartupError

if TYPE_CHECKING:
    from arbormcp._auth.keys import Authenticator


def _names_an_issuer() -> bool:
    return is_set("MCP_OAUTH_ISSUER") or is_set("MCP_LOGIN_PROVIDER")


@dataclass(frozen=True, kw_only=True, eq=False)
class HTTPConfig:
    """How to serve HTTP.

    What is left out comes from the environment, or takes its default. Raises
    `StartupError`, naming the variable, for a value that cannot be used.

    Args:
        host: Where to listen: by default `0.0.0.0`, or `127.0.0.1` with auth disabled.
        port: The port to listen on.
        path: The endpoint's path. By default `/mcp`, and that of the public URL that
            `OAuth` or `Login` was given.
        api_key: A bearer token that may use everything.
        auth: Further ways to authenticate, from `arbormcp.auth` or of your own.
        auth_disabled: Serve callers who bring no credentials.
        allowed_hosts: The names that a request's `Host` may have.
        allowed_origins: The origins of web pages that may call. Turns on CORS.
        sessions: False issues no session ids, so older clients cannot be asked
            questions or subscribe.
        server: "hypercorn" or "uvicorn". By default uvicorn, if the `fast` extra is
            installed and there is no `certfile`.
        workers: How many processes share the port.
        certfile: A PEM certificate, to serve HTTPS.
        keyfile: Its private key.
    """

    host: str | None = from_env("MCP_HTTP_HOST")
    port: int = from_env("PORT")
    path: str | None = from_env("MCP_HTTP_PATH")
    api_key: str | None = from_env("MCP_API_KEY")
    auth: "Authenticator | Sequence[Authenticator]" = field(default=(), repr=False)
    auth_disabled: bool = from_env("MCP_AUTH_DISABLED")
    allowed_hosts: Sequence[str] = from_env("MCP_ALLOWED_HOSTS")
    allowed_origins: Sequence[str] = from_env("MCP_ALLOWED_ORIGINS")
    sessions: bool = True
    server: str | None = from_env("MCP_HTTP_SERVER")
    workers: int = from_env("MCP_WORKERS")
    certfile: str | os.PathLike[str] | None = from_env("MCP_TLS_CERTFILE")
    keyfile: str | os.PathLike[str] | None = from_env("MCP_TLS_KEYFILE")

    def __post_init__(self) -> None:
        opted_out = self.auth_disabled
        opted_in = self.api_key is not None or bool(self.auth)
        resolve(self)
        if opted_out and not opted_in:
            object.__setattr__(self, "api_key", None)
        elif opted_in and not opted_out:
            object.__setattr__(self, "auth_disabled", False)
        elif self.auth_disabled and (self.api_key or self.auth or _names_an_issuer()):
            raise StartupError(
                "MCP_AUTH_DISABLED is set, and so is MCP_API_KEY or another "
                "authenticator. Unset one."
            )

    @property
    def _bind_host(self) -> str:
        default = "127.0.0.1" if self.auth_disabled else "0.0.0.0"
        return (self.host or "").strip("[]") or default
