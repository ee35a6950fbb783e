"""The HTTP request behind a call, as the Starlette object that ported code reads."""

import secrets
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import arbormcp

Scope = MutableMapping[str, Any]

# A handler gets only headers from the core, so one of them names the whole request.
_TICKET = "x-arbormcp-compat-request"

_in_flight: dict[str, Scope] = {}


@contextmanager
def remembered(scope: Scope) -> Iterator[Scope]:
    """A scope whose handler can read what ASGI middleware has put in this one."""
    ticket = secrets.token_hex(16)
    name = _TICKET.encode()
    headers = [header for header in scope["headers"] if header[0] != name]
    _in_flight[ticket] = scope
    try:
        yield {**scope, "headers": [*headers, (name, ticket.encode())]}
    finally:
        del _in_flight[ticket]


def headers_of(native: arbormcp.Context) -> dict[str, str]:
    """The headers that the client sent, by lower-case name."""
    headers = {name.lower(): value for name, value in native.headers.items()}
    headers.pop(_TICKET, None)
    return headers


def request_of(native: arbormcp.Context) -> Any:
    """None on stdio."""
    if not native.headers:
        return None
    from starlette.requests import Request

    headers = [
        (name.encode("latin-1"), value.encode("latin-1", "replace"))
        for name, value in headers_of(native).items()
    ]
    bare = {"type": "http", "method": "POST", "path": "/mcp"}
    scope = _in_flight.get(native.headers.get(_TICKET, ""), bare)
    return Request({**scope, "headers": headers})
