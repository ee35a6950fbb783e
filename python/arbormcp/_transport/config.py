"""The settings of the HTTP transport. Importing them loads no HTTP code."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from arbormcp._support.settings import (
    boolean,
    choice,
    from_env,
    integer,
    items,
    resolve,
    setting,
)
from arbormcp._wire.errors import StartupError

if TYPE_CHECKING:
    from arbormcp._auth.keys import Authenticator


def _text(value: Any) -> str:
    text = str(value).strip()
    if not text:
        raise ValueError("non-empty")
    return text


def _hosts(value: str | Sequence[str]) -> tuple[str, ...]:
    if any("/" in host or " " in host for host in items(value)):
        raise ValueError(
            "comma-separated host names without a scheme, such as mcp.example.com"
        )
    return items(value)


def _origins(value: str | Sequence[str]) -> tuple[str, ...]:
    origins = tuple(origin.rstrip("/") for origin in items(value))
    for origin in origins:
        is_origin = "://" in origin and origin.count("/") == 2 and " " not in origin
        if origin != "*" and not is_origin:
            raise ValueError(
                "comma-separated origins with a scheme and no path, "
                "such as https://app.example.com"
            )
    return origins


def _names_an_issuer() -> bool:
    variables = "MCP_OAUTH_ISSUER", "MCP_LOGIN_PROVIDER"
    return any(setting(variable, str, None) for variable in variables)


@dataclass(frozen=True, kw_only=True, eq=False)
class HTTPConfig:
    """How to serve HTTP.

    What is left out comes from the environment, or takes its default. Raises
    `StartupError`, naming the variable, for a value that cannot be used.

    Args:
        host: Where to listen: by default `0.0.0.0`, or `127.0.0.1` with auth disabled.
        port: The port, whose endpoint is `/mcp`.
        api_key: A bearer token that may use everything.
        auth: Further ways to authenticate, from `arbormcp.auth` or of your own.
        auth_disabled: Serve callers who bring no credentials.
        allowed_hosts: The names that a request's `Host` may have.
        allowed_origins: The origins of web pages that may call. Turns on CORS.
        sessions: False issues no session ids, so older clients cannot be asked
            questions or subscribe.
        server: "hypercorn", or "uvicorn" with the `fast` extra.
        workers: How many processes share the port.
        certfile: A PEM certificate, to serve HTTPS.
        keyfile: Its private key.
    """

    host: str | None = from_env("MCP_HTTP_HOST", _text, None)
    port: int = from_env("PORT", integer(0, 65535), 8080)
    api_key: str | None = from_env("MCP_API_KEY", _text, None, secret=True)
    auth: "Authenticator | Sequence[Authenticator]" = field(default=(), repr=False)
    auth_disabled: bool = from_env("MCP_AUTH_DISABLED", boolean, False)
    allowed_hosts: Sequence[str] = from_env("MCP_ALLOWED_HOSTS", _hosts, ())
    allowed_origins: Sequence[str] = from_env("MCP_ALLOWED_ORIGINS", _origins, ())
    sessions: bool = True
    server: str = from_env(
        "MCP_HTTP_SERVER", choice("hypercorn", "uvicorn"), "hypercorn"
    )
    workers: int = from_env("MCP_WORKERS", integer(1, 1024), 1)
    certfile: str | os.PathLike[str] | None = from_env("MCP_TLS_CERTFILE", _text, None)
    keyfile: str | os.PathLike[str] | None = from_env("MCP_TLS_KEYFILE", _text, None)

    _server_chosen: ClassVar[bool]

    def __post_init__(self) -> None:
        opted_out = self.auth_disabled
        opted_in = self.api_key is not None or bool(self.auth)
        chosen = setting("MCP_HTTP_SERVER", str, None, self.server)
        object.__setattr__(self, "_server_chosen", chosen is not None)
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
