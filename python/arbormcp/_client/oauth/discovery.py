"""From a server's refusal to the authorization server that can lift it."""

import re
from ipaddress import ip_address
from typing import TypeVar

import anyio
import httpx
import msgspec
from msgspec import Struct

from arbormcp._client.errors import ConnectionFailed, SignInFailed
from arbormcp._client.http.origin import fetch

T = TypeVar("T")

FETCH_SECONDS = 30.0

# A scheme, or one parameter of the scheme before it.
_PIECE = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*+)"|([^\s,]*)))?')
_RESOURCE = "/.well-known/oauth-protected-resource"
_OAUTH = "/.well-known/oauth-authorization-server"
_OPENID = "/.well-known/openid-configuration"


class Challenge(Struct, frozen=True):
    """What a `WWW-Authenticate: Bearer` header asks for."""

    error: str | None = None
    scopes: tuple[str, ...] = ()
    metadata_url: str | None = None


class Issuer(Struct, frozen=True):
    """An authorization server's metadata (RFC 8414)."""

    issuer: str
    token_endpoint: str
    authorization_endpoint: str | None = None
    registration_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None


class Protection(Struct, frozen=True):
    """How a server is protected. `resource` is the name that its tokens must carry."""

    resource: str
    scopes: list[str]
    issuer: Issuer


class _Resource(Struct):
    """A protected resource's metadata (RFC 9728)."""

    resource: str
    authorization_servers: list[str] = []
    scopes_supported: list[str] | None = None


def challenge_of(response: httpx.Response) -> Challenge:
    fields = {}
    is_bearer = False
    for piece in _PIECE.finditer(response.headers.get("www-authenticate", "")):
        name, quoted, bare = piece.groups()
        if quoted is None and bare is None:
            is_bearer = name.lower() == "bearer"
        elif is_bearer:
            fields[name.lower()] = bare or re.sub(r"\\(.)", r"\1", quoted or "")
    scopes = tuple(fields.get("scope", "").split())
    return Challenge(fields.get("error"), scopes, fields.get("resource_metadata"))


async def discover(
    server: httpx.URL, challenge: Challenge, issuer: str | None
) -> Protection:
    """`issuer`, if given, is the only one to trust. Raises `SignInFailed`."""
    check_url(str(server), server)
    resource = await _resource(server, challenge)
    if resource is None:
        name = str(server.copy_with(query=None))
        return Protection(name, [], await _issuer_at_origin(server, issuer))
    _check_covers(resource.resource, server)
    offered = resource.authorization_servers
    if not offered:
        raise SignInFailed("The server names no authorization server.")
    if issuer is not None and issuer not in offered:
        raise SignInFailed(
            f"These credentials are for {issuer}, and the server now names "
            f"{shown(offered[0])}. They were not sent there."
        )
    name = issuer or offered[0]
    found = await _issuer(name, server)
    if found is None:
        raise SignInFailed(f"{shown(name)} has no authorization server metadata.")
    return Protection(resource.resource, resource.scopes_supported or [], found)


async def send(request: httpx.Request) -> httpx.Response:
    """Raises `ConnectionFailed`, also when the answer is late."""
    request.headers["accept"] = "application/json"
    with anyio.move_on_after(FETCH_SECONDS):
        return await fetch(request)
    host = request.url.netloc.decode()
    raise ConnectionFailed(f"{host} had not answered after {FETCH_SECONDS:g} s.")


def check_url(text: str, server: httpx.URL) -> httpx.URL:
    """Secrets travel by HTTPS. Only a local server may point to this machine."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise SignInFailed("Signing in led to an invalid URL.") from None
    if _is_loopback(url.host):
        if not _is_loopback(server.host):
            raise SignInFailed("A remote server sent the sign-in to this machine.")
        if url.scheme == "http":
            return url
    if url.scheme != "https" or not url.host:
        place = shown(f"{url.scheme}://{url.host}")
        raise SignInFailed(f"Signing in needs HTTPS, and {place} is not.")
    return url


def shown(text: object) -> str:
    """Someone else's text, fit for an error."""
    return repr(str(text)[:200])


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _path(url: httpx.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")


def _check_covers(resource: str, server: httpx.URL) -> None:
    """Or a server could have us fetch a token for another, and then read it."""
    url = check_url(resource, server)
    is_above = f"{_path(server)}/".startswith(f"{_path(url)}/")
    if _origin(url) != _origin(server) or not is_above:
        raise SignInFailed(
            f"The server wants a token for {shown(resource)}, which is not its address."
        )


async def _resource(server: httpx.URL, challenge: Challenge) -> _Resource | None:
    root = _origin(server) + _RESOURCE
    places = [root + _path(server), root]
    if challenge.metadata_url:
        places.insert(0, challenge.metadata_url)
    return await _first_document(places, _Resource, server)


async def _issuer(name: str, server: httpx.URL) -> Issuer | None:
    url = check_url(name, server)
    origin, path = _origin(url), _path(url)
    places = [origin + _OAUTH + path, origin + _OPENID + path, origin + path + _OPENID]
    found = await _first_document(places, Issuer, server)
    if found is None:
        return None
    # A bare origin is often written with a slash in one place and none in the other.
    spellings = {name}
    if not path:
        spellings |= {origin, f"{origin}/"}
    if found.issuer not in spellings:
        raise SignInFailed(
            f"The metadata of {shown(name)} is that of {shown(found.issuer)}."
        )
    for endpoint in (
        found.token_endpoint,
        found.authorization_endpoint,
        found.registration_endpoint,
    ):
        if endpoint is not None:
            check_url(endpoint, server)
    return found


async def _issuer_at_origin(server: httpx.URL, issuer: str | None) -> Issuer:
    """Revision 2025-03-26 has no resource metadata: the server is its own issuer."""
    found = await _issuer(issuer or _origin(server), server)
    if found is None:
        raise SignInFailed(
            "The server wants credentials, and has no OAuth metadata. "
            "If it takes a key, pass that as auth=."
        )
    return found


async def _first_document(
    places: list[str], shape: type[T], server: httpx.URL
) -> T | None:
    for place in dict.fromkeys(places):
        response = await send(httpx.Request("GET", check_url(place, server)))
        if response.status_code != 200:
            continue
        try:
            return msgspec.json.decode(response.content, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            continue  # Many sites answer every path with their home page.
    return None
