"""The paths, parameters and errors of the sign-in endpoints, on plain ASGI."""

import re
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import msgspec

from arbormcp._auth.bearer import OFFLINE_ACCESS
from arbormcp._auth.urls import web_address

AUTHORIZE_PATH = "/oauth/authorize"
CONSENT_PATH = "/oauth/consent"
CALLBACK_PATH = "/oauth/callback"
REGISTER_PATH = "/oauth/register"
TOKEN_PATH = "/oauth/token"
REVOKE_PATH = "/oauth/revoke"
KEYS_PATH = "/oauth/jwks"

MAX_REQUEST_BYTES = 64 * 1024
MAX_PARAMETERS = 50

MAX_SCOPE_LENGTH = 4096  # of all the scopes in one request

_SCOPES = re.compile(r"[ !#-\[\]-~]*")

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ALWAYS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    # With `no-referrer`, browsers would send the consent form with `Origin: null`.
    "referrer-policy": "same-origin",
}


class OAuthError(Exception):
    """A refusal, under its code from RFC 6749. The text is for the client to read."""

    def __init__(self, code: str, description: str, status: int = 400) -> None:
        super().__init__(description)
        self.code = code
        self.status = status

    def fields(self) -> dict[str, str]:
        return {"error": self.code, "error_description": str(self)}


class Parameters:
    """A query or a form. An empty value is a missing one, as RFC 6749 has it."""

    def __init__(self, encoded: bytes) -> None:
        self._values: dict[str, list[str]] = {}
        try:
            pairs = parse_qsl(encoded.decode(), max_num_fields=MAX_PARAMETERS)
        except ValueError:
            raise OAuthError("invalid_request", "The request is malformed.") from None
        for name, value in pairs:
            self._values.setdefault(name, []).append(value)

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def get(self, name: str) -> str:
        """Raises `OAuthError` if it is repeated, since a proxy may read the other."""
        values = self.all(name) or [""]
        if len(values) > 1:
            raise OAuthError("invalid_request", f"The request has {name} twice.")
        return values[0]

    def require(self, name: str) -> str:
        value = self.get(name)
        if not value:
            raise OAuthError("invalid_request", f"The request has no {name}.")
        return value


class Request:
    """`issuer` is the public URL of the application that received it."""

    def __init__(self, scope: Message, receive: Receive, issuer: str) -> None:
        self.issuer = issuer
        self._scope = scope
        self._receive = receive

    def query(self) -> Parameters:
        return Parameters(self._scope.get("query_string", b""))

    async def form(self) -> Parameters:
        return Parameters(await self.body())

    async def body(self) -> bytes:
        """Raises `OAuthError` if it is too large. The transport bounds the wait."""
        body, more = b"", True
        while more:
            message = await self._receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_REQUEST_BYTES:
                problem = f"The body is larger than {MAX_REQUEST_BYTES:,} bytes."
                raise OAuthError("invalid_request", problem, 413)
        return body

    def headers(self, name: bytes) -> list[str]:
        pairs = self._scope["headers"]
        return [value.decode("latin-1") for key, value in pairs if key == name]

    def cookie(self, name: str) -> str:
        # `http.cookies` drops every cookie if it dislikes any one of them.
        for pair in ";".join(self.headers(b"cookie")).split(";"):
            # Any other blank is part of a name, which a subdomain could have set.
            key, _, value = pair.strip(" \t").partition("=")
            if key == name:
                return value
        return ""


class Response:
    """A whole response, which nothing may cache."""

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        self.status = status
        self.headers = {**_ALWAYS, **headers, "content-length": str(len(body))}
        self.body = body

    async def send(self, send: Send) -> None:
        fields = [(key.encode(), text.encode()) for key, text in self.headers.items()]
        await send(
            {"type": "http.response.start", "status": self.status, "headers": fields}
        )
        await send({"type": "http.response.body", "body": self.body})


def json_response(document: object, status: int = 200) -> Response:
    body = msgspec.json.encode(document)
    return Response(status, {"content-type": "application/json"}, body)


def redirect(url: str) -> Response:
    """303, since on a 307 the browser would send the consent form on as well."""
    return Response(303, {"location": url}, b"")


def with_query(url: str, parameters: Mapping[str, str]) -> str:
    """The URL with the parameters that have a value, after those it already has."""
    given = {name: value for name, value in parameters.items() if value}
    query = urlencode(given, quote_via=quote)
    if "?" in url:
        return f"{url}&{query}"
    return f"{url}?{query}"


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
