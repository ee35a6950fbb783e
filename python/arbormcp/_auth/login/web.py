"""The paths, parameters, cookies and errors of the sign-in endpoints."""

import re
from typing import Self
from urllib.parse import urlsplit

import msgspec

from arbormcp._auth.urls import web_address
from arbormcp._pages.messages import BadRequest, PageRequest, Parameters, Response
from arbormcp._support.urls import origin_of
from arbormcp._wire.principal import OFFLINE_ACCESS

AUTHORIZE_PATH = "/oauth/authorize"
CONSENT_PATH = "/oauth/consent"
CALLBACK_PATH = "/oauth/callback"
FAILURE_PATH = "/oauth/failure"
PAGES_PATH = "/oauth/pages/"
REGISTER_PATH = "/oauth/register"
TOKEN_PATH = "/oauth/token"
REVOKE_PATH = "/oauth/revoke"
KEYS_PATH = "/oauth/jwks"

MAX_SCOPE_LENGTH = 4096  # of all the scopes in one request

_SCOPES = re.compile(r"[ !#-\[\]-~]*")
_NOT_FOR_DESCRIPTIONS = re.compile(r"[^ !#-\[\]-~]")  # RFC 6749, 4.1.2.1


class OAuthError(BadRequest):
    """A refusal, under its code from RFC 6749. The text is for the client to read."""

    def __init__(self, code: str, description: str, status: int = 400) -> None:
        super().__init__(description, status)
        self.code = code

    @classmethod
    def of(cls, error: BadRequest) -> Self:
        if isinstance(error, cls):
            return error
        return cls("invalid_request", str(error), error.status)

    def fields(self) -> dict[str, str]:
        description = _NOT_FOR_DESCRIPTIONS.sub("?", str(self))
        return {"error": self.code, "error_description": description}


class Cookie:
    """A cookie of ours, which scripts cannot read and other sites cannot post with."""

    def __init__(self, name: str, resource: str, lifetime: int) -> None:
        self._name, self._secure_name = name, f"__Host-{name}"
        self._attributes = f"Path=/; HttpOnly; SameSite=Lax; Max-Age={lifetime}"
        # The prefix keeps other hosts, subdomains included, from planting it. Plain
        # HTTP is only for loopback, where Safari would drop a `Secure` cookie.
        if origin_of(resource).startswith("https:"):
            self._name = self._secure_name
            self._attributes += "; Secure"

    def read(self, request: PageRequest) -> str:
        return request.cookie(self._name) or request.cookie(self._secure_name)

    def set(self, response: Response, value: str) -> Response:
        response.headers["set-cookie"] = f"{self._name}={value}; {self._attributes}"
        return response


def json_response(document: object, status: int = 200) -> Response:
    body = msgspec.json.encode(document)
    return Response(status, {"content-type": "application/json"}, body)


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
        if not is_same_resource(named, resource):
            raise OAuthError(
                "invalid_target", f"This server grants access only to {resource}."
            )


def is_same_resource(named: str, resource: str) -> bool:
    return web_address(named) is not None and _canonical(named) == _canonical(resource)


def _canonical(address: str) -> tuple[str, str, str]:
    url = urlsplit(address)
    return origin_of(address), url.path.rstrip("/"), url.query
