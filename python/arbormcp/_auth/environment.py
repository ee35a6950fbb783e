"""Builds the authenticators that the environment describes."""

from typing import Any

from arbormcp._support.settings import GROUPS, is_set, setting
from arbormcp._wire.errors import StartupError

from .bearer import AuthorizationServer, ProtectedResource


def oauth_from_environment(given: list[Any]) -> ProtectedResource | None:
    """None if no `MCP_OAUTH_*` variable is set, or if the code has given an `OAuth`.

    Raises `StartupError` for a bad variable.
    """
    if not _is_described("OAuth"):
        return None
    from .oauth import OAuth

    if any(isinstance(one, OAuth) for one in given):
        return None
    issuer, audience = setting("MCP_OAUTH_ISSUER"), setting("MCP_OAUTH_AUDIENCE")
    if not (issuer and audience):
        raise StartupError(
            "OAuth needs both MCP_OAUTH_ISSUER and MCP_OAUTH_AUDIENCE, the URL of "
            "this server."
        )
    return OAuth(
        issuer,
        audience,
        scopes=setting("MCP_OAUTH_SCOPES"),
        implies=setting("MCP_OAUTH_IMPLIES"),
        resource=setting("MCP_OAUTH_RESOURCE"),
        advertise=setting("MCP_OAUTH_ADVERTISE"),
        grants=setting("MCP_OAUTH_GRANTS"),
        scope_prefix=setting("MCP_OAUTH_SCOPE_PREFIX"),
        tenants=setting("MCP_OAUTH_TENANTS"),
        client_ids=setting("MCP_OAUTH_CLIENT_IDS"),
        jwks_uri=setting("MCP_OAUTH_JWKS_URI"),
        introspect=setting("MCP_OAUTH_INTROSPECT"),
    )


def login_from_environment() -> AuthorizationServer | None:
    """None if no `MCP_LOGIN_*` variable is set. Raises `StartupError` for a bad one."""
    if not _is_described("Login"):
        return None
    from .login.login import DESKTOP_SCHEMES, Login
    from .login.rules import Rules

    schemes = setting("MCP_LOGIN_REDIRECT_SCHEMES")
    return Login(
        setting("MCP_LOGIN_PROVIDER"),
        setting("MCP_LOGIN_CLIENT_ID"),
        setting("MCP_LOGIN_CLIENT_SECRET"),
        resource=setting("MCP_LOGIN_RESOURCE"),
        allow=setting("MCP_LOGIN_ALLOW", parse=Rules),
        upstream_scopes=setting("MCP_LOGIN_UPSTREAM_SCOPES"),
        advertise=setting("MCP_LOGIN_ADVERTISE"),
        tenants=setting("MCP_LOGIN_TENANTS"),
        redirect_schemes=DESKTOP_SCHEMES if schemes is None else schemes,
        github_url=setting("MCP_LOGIN_GITHUB_URL"),
        redirect_uris=setting("MCP_LOGIN_REDIRECT_URIS"),
        provider_parameters=setting("MCP_LOGIN_PROVIDER_PARAMETERS"),
        client_documents=setting("MCP_LOGIN_CLIENT_DOCUMENTS"),
        documents_proxy=setting("MCP_LOGIN_DOCUMENTS_PROXY"),
        assertion_issuers=setting("MCP_LOGIN_ASSERTION_ISSUERS"),
        assertion_clients=setting("MCP_LOGIN_ASSERTION_CLIENTS"),
    )


def _is_described(group: str) -> bool:
    return any(is_set(one.variable) for one in GROUPS[group])
