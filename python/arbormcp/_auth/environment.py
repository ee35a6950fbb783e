"""Builds the authenticators that the environment describes."""

from typing import Any

from arbormcp._support.settings import items, setting
from arbormcp._wire.errors import StartupError

from .bearer import AuthorizationServer, ProtectedResource
from .variables import LOGIN, OAUTH


def oauth_from_environment(given: list[Any]) -> ProtectedResource | None:
    """None if no `MCP_OAUTH_*` variable is set, or if the code has given an `OAuth`.

    Raises `StartupError` for a bad variable.
    """
    if not any(map(_text, OAUTH)):
        return None
    from .oauth import OAuth

    if any(isinstance(one, OAuth) for one in given):
        return None
    issuer, audience = _text("MCP_OAUTH_ISSUER"), _text("MCP_OAUTH_AUDIENCE")
    if not (issuer and audience):
        raise StartupError(
            "OAuth needs both MCP_OAUTH_ISSUER and MCP_OAUTH_AUDIENCE, the URL of "
            "this server."
        )
    return OAuth(
        issuer,
        audience,
        scopes=_list("MCP_OAUTH_SCOPES"),
        implies=setting("MCP_OAUTH_IMPLIES", _hierarchy, None),
        resource=_text("MCP_OAUTH_RESOURCE") or None,
        advertise=setting("MCP_OAUTH_ADVERTISE", _words_or_none, None),
        grants=_list("MCP_OAUTH_GRANTS"),
        scope_prefix=_text("MCP_OAUTH_SCOPE_PREFIX"),
        tenants=_list("MCP_OAUTH_TENANTS"),
        client_ids=_list("MCP_OAUTH_CLIENT_IDS"),
        jwks_uri=_text("MCP_OAUTH_JWKS_URI") or None,
        introspect=setting("MCP_OAUTH_INTROSPECT", _credentials, None),
    )


def login_from_environment() -> AuthorizationServer | None:
    """None if no `MCP_LOGIN_*` variable is set. Raises `StartupError` for a bad one."""
    if not any(map(_text, LOGIN)):
        return None
    from .login.login import DESKTOP_SCHEMES, Login
    from .login.rules import Rules

    return Login(
        _text("MCP_LOGIN_PROVIDER"),
        _text("MCP_LOGIN_CLIENT_ID"),
        _text("MCP_LOGIN_CLIENT_SECRET"),
        resource=_text("MCP_LOGIN_RESOURCE"),
        allow=setting("MCP_LOGIN_ALLOW", Rules, None),
        upstream_scopes=_list("MCP_LOGIN_UPSTREAM_SCOPES"),
        advertise=setting("MCP_LOGIN_ADVERTISE", _words_or_none, None),
        tenants=_list("MCP_LOGIN_TENANTS"),
        redirect_schemes=setting(
            "MCP_LOGIN_REDIRECT_SCHEMES", _words_or_none, [*DESKTOP_SCHEMES]
        ),
        github_url=_text("MCP_LOGIN_GITHUB_URL") or None,
    )


def _text(variable: str) -> str:
    return setting(variable, str, "")


def _list(variable: str) -> list[str]:
    return _words(_text(variable))


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _words_or_none(text: str) -> list[str]:
    """An empty variable is an unset one, so an empty list needs a word."""
    if text.lower() == "none":
        return []
    return _words(text)


def _hierarchy(text: str) -> Any:
    implies: dict[str, list[str]] = {}
    for rule in items(text):
        scope, _, included = rule.partition("=")
        if len(scope.split()) != 1 or not included.split():
            raise ValueError("a list such as: admin=write billing, write=read")
        implies.setdefault(scope.strip(), []).extend(included.split())
    return implies


def _credentials(text: str) -> Any:
    client_id, _, secret = text.partition(":")
    return client_id, secret
