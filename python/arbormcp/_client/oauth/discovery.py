"""From a server's refusal to the authorization server that can lift it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from msgspec import Struct

from arbormcp._client.errors import ConnectionFailed, SignInFailed
from arbormcp._log.redaction import redact
from arbormcp._oauth.metadata import ServerMetadata, first_document, metadata_urls
from arbormcp._oauth.requests import Refused, Unavailable
from arbormcp._support.urls import RESOURCE_PATH, is_loopback, origin_of

FETCH_SECONDS = 30.0

# A scheme, or one parameter of the scheme before it.
_PIECE = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*+)"|([^\s,]*)))?')


class RefusedByIssuer(SignInFailed):
    """An OAuth error response. `code` is its `error`."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Challenge(Struct, frozen=True):
    """What a `WWW-Authenticate: Bearer` header asks for."""

    error: str | None = None
    scopes: tuple[str, ...] = ()
    metadata_url: str | None = None


class Protection(Struct, frozen=True):
    """How a server is protected. `resource` is the name that its tokens must carry."""

    resource: str
    scopes: list[str]
    issuer: ServerMetadata


class _Resource(Struct):
    """A protected resource's metadata (RFC 9728)."""

    resource: str
    authorization_servers: list[str] = []
    scopes_supported: list[str] | None = None


def server_at(url: str) -> httpx.URL:
    """The URL as the transport names it to an `auth=`, and as the token file does."""
    return httpx.URL(url.strip()).copy_with(userinfo=b"", fragment=None)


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
    server: httpx.URL,
    challenge: Challenge,
    issuer: str | None,
    *,
    has_secret: bool = False,
) -> Protection:
    """How `server` is protected. `issuer`, if given, is the only one to trust.

    Raises `SignInFailed`, or in an outage a plain `ConnectionFailed`.
    """
    check_url(str(server), server)
    with explained("the request for metadata"):
        resource = await _resource(server, challenge)
        if resource is None:
            name = str(server.copy_with(query=None))
            return Protection(name, [], await _issuer_at_origin(server, issuer))
        _check_covers(resource.resource, server)
        name = _chosen(resource.authorization_servers, issuer)
        if has_secret and not may_see_secret(name, server, issuer):
            raise SignInFailed(
                f"The server names the authorization server {shown(name)}. The client "
                "secret was not sent there. If it belongs there, pass that as issuer=."
            )
        found = await issuer_metadata(name, server, issuer)
    if found is None:
        raise SignInFailed(f"{shown(name)} has no authorization server metadata.")
    return Protection(resource.resource, resource.scopes_supported or [], found)


def may_see_secret(named: str, server: httpx.URL, issuer: str | None) -> bool:
    """A server may not choose who gets the user's secret, unless that is itself."""
    return issuer is not None or origin_of(check_url(named, server)) == origin_of(
        server
    )


async def issuer_metadata(
    name: str, server: httpx.URL, trusted: str | None = None
) -> ServerMetadata | None:
    """The metadata at `name`, which must declare that issuer, or else `trusted`."""
    url = check_url(name, server)
    found = await first_document(
        metadata_urls(str(url), openid_first=False),
        ServerMetadata,
        accept=lambda metadata: metadata.token_endpoint is not None,
        timeout=FETCH_SECONDS,
    )
    if found is None:
        return None
    if not is_same_issuer(found.issuer, trusted or name):
        raise SignInFailed(
            f"The metadata of {shown(name)} is that of {shown(found.issuer)}. "
            "If you trust that issuer, pass it as issuer=."
        )
    for endpoint in (
        found.token_endpoint,
        found.authorization_endpoint,
        found.registration_endpoint,
    ):
        if endpoint is not None:
            check_url(endpoint, server)
    return found


def is_same_issuer(one: str, other: str) -> bool:
    """A bare origin is often written with a slash in one place and none in another."""
    bare = one.removesuffix("/")
    return one == other or (bare == other.removesuffix("/") and bare.count("/") == 2)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns the failure of `what` into the client's errors.

    An outage is no `SignInFailed`: it opened no window, so it can be tried again.
    """
    try:
        yield
    except Unavailable as error:
        raise ConnectionFailed(f"Signing in failed at {what}: {error}") from None
    except Refused as error:
        if error.code:
            raise refusal(what, error.code, error.description) from None
        raise SignInFailed(f"Signing in failed at {what}: {error}") from None


def refusal(what: str, code: str, description: str | None) -> RefusedByIssuer:
    reason = shown(redact(": ".join(filter(None, (code, description)))))
    return RefusedByIssuer(f"The authorization server refused {what}: {reason}.", code)


def check_url(text: str, server: httpx.URL) -> httpx.URL:
    """Secrets travel by HTTPS. Only a local server may point to this machine."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise SignInFailed("Signing in led to an invalid URL.") from None
    if is_loopback(url.host):
        if not is_loopback(server.host):
            raise SignInFailed("A remote server sent the sign-in to this machine.")
        if url.scheme == "http":
            return url
    if url.scheme != "https" or not url.host:
        place = shown(f"{url.scheme}://{url.host}")
        raise SignInFailed(f"Signing in needs HTTPS, and {place} is not.")
    return url


def shown(text: object) -> str:
    """Someone else's text, fit for an error."""
    return repr(str(text)[:300])


def _chosen(offered: list[str], issuer: str | None) -> str:
    """Which of the authorization servers that a server names to use."""
    if not offered:
        raise SignInFailed("The server names no authorization server.")
    if issuer is None:
        return offered[0]
    for name in offered:
        if is_same_issuer(name, issuer):
            return name
    # Some name a tenant's URL, whose metadata declares the issuer. Any site could
    # declare that, so only the issuer's own is believed.
    for name in offered:
        if name.startswith(origin_of(issuer) + "/"):
            return name
    raise SignInFailed(
        f"These credentials are for {issuer}, and the server names "
        f"{shown(offered[0])}. They were not sent there."
    )


def _path(url: httpx.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")


def _check_covers(resource: str, server: httpx.URL) -> None:
    """Or a server could have us fetch a token for another, and then read it."""
    url = check_url(resource, server)
    is_above = f"{_path(server)}/".startswith(f"{_path(url)}/")
    if origin_of(url) != origin_of(server) or not is_above:
        raise SignInFailed(
            f"The server wants a token for {shown(resource)}, which is not the URL "
            "that you gave. If that is the same server, connect to it by that URL."
        )


async def _resource(server: httpx.URL, challenge: Challenge) -> _Resource | None:
    root = origin_of(server) + RESOURCE_PATH
    urls = [root + _path(server), root]
    if challenge.metadata_url:
        urls.insert(0, str(check_url(challenge.metadata_url, server)))
    return await first_document(urls, _Resource, timeout=FETCH_SECONDS)


async def _issuer_at_origin(server: httpx.URL, issuer: str | None) -> ServerMetadata:
    """Revision 2025-03-26 has no resource metadata: the server is its own issuer."""
    found = await issuer_metadata(issuer or origin_of(server), server)
    if found is None:
        raise SignInFailed(
            "The server wants credentials (401), and has no OAuth metadata. If it "
            "takes a key, pass that as auth=, or in an Authorization header."
        )
    return found
