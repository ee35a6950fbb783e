"""The parameters that the authorization and token endpoints have in common."""

import re
from urllib.parse import urlsplit

from arbormcp._auth.bearer import OFFLINE_ACCESS
from arbormcp._auth.urls import web_address

from .web import OAuthError, Parameters

MAX_SCOPE_LENGTH = 4096  # of all the scopes in one request

_SCOPES = re.compile(r"[ !#-\[\]-~]*")


def requested_scopes(parameters: Parameters) -> list[str]:
    """Raises `OAuthError` if they are malformed."""
    text = parameters.get("scope")
    if len(text) > MAX_SCOPE_LENGTH or not _SCOPES.fullmatch(text):
        raise OAuthError("invalid_scope", "The scope is malformed or too long.")
    # Some clients always add these. Every grant can be refreshed, and none has an
    # ID token.
    return sorted(set(text.split()) - {OFFLINE_ACCESS, "openid"})


def check_resource(parameters: Parameters, resource: str) -> None:
    """Raise `OAuthError` if the client wants a token for anything else (RFC 8707)."""
    for named in parameters.all("resource"):
        if web_address(named) is None or _canonical(named) != _canonical(resource):
            raise OAuthError(
                "invalid_target", f"This server grants access only to {resource}."
            )


def origin_of(address: str) -> str:
    """As a browser writes it: in lower case, and without a default port."""
    url = urlsplit(address)
    default_port = {"http": ":80", "https": ":443"}[url.scheme]
    return f"{url.scheme}://{url.netloc.lower().removesuffix(default_port)}"


def _canonical(address: str) -> tuple[str, str, str]:
    url = urlsplit(address)
    return origin_of(address), url.path.rstrip("/"), url.query
