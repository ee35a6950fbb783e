"""Who the clients are, and where a browser may be sent back to them."""

import re
import time
from collections.abc import Collection
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from arbormcp._auth.bearer import Json
from arbormcp._auth.urls import is_loopback, web_address
from arbormcp._support.signing import Signer, random_id

from .documents import Documents
from .web import OAuthError

MAX_NAME_LENGTH = 100
MAX_URL_LENGTH = 2048  # also of all the redirects of one registration

_NEVER = 2**53
_LOOPBACK = re.compile(
    r"(http://(?:127\.0\.0\.1|\[::1\]|localhost))(?::\d+)?(?=[/?]|$)"
)
_URI = re.compile(r"([a-z][a-z0-9+.-]*):[\w.~:/?\[\]@!$&'()*+,;=%-]+", re.ASCII)


class RegisteredClient(Struct, frozen=True):
    """`publisher` is the host of its metadata document, if it has one."""

    name: str
    redirect_uris: list[str]
    publisher: str | None = None


class _Metadata(Struct):
    """What a client says of itself, by RFC 7591."""

    redirect_uris: list[str] = []
    client_id: str | None = None
    client_name: str | None = None
    token_endpoint_auth_method: str | None = None
    token_endpoint_auth_methods_supported: list[str] = []


class Clients:
    """Nothing is stored: a client's id is a signed record, or a document's URL."""

    def __init__(self, signer: Signer, schemes: Collection[str]) -> None:
        self._signer = signer
        self._schemes = schemes
        self._documents = Documents()

    def register(self, body: bytes) -> Json:
        """The answer to a request for registration. Raises `OAuthError`."""
        metadata = _read(body, "invalid_client_metadata")
        uris = metadata.redirect_uris
        if not uris or sum(len(uri) + 3 for uri in uris) > MAX_URL_LENGTH:
            raise OAuthError(
                "invalid_redirect_uri",
                f"Give redirect_uris, of at most {MAX_URL_LENGTH} characters in all.",
            )
        for uri in uris:
            self._check_scheme(uri)
        name = _shown(metadata.client_name or "") or "An app with no name"
        # The random part keeps two registrations from sharing their tokens.
        client_id = self._signer.seal([random_id(8), name, uris], _NEVER)
        return {
            "client_id": client_id,
            "client_id_issued_at": int(time.time()),
            "client_name": name,
            "redirect_uris": uris,
            "token_endpoint_auth_method": "none",
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
        }

    async def find(self, client_id: str) -> RegisteredClient:
        """Raises `OAuthError` if there is no such client."""
        if _names_a_document(client_id):
            return await self._published(client_id)
        return self._registered(client_id)

    def check_known(self, client_id: str) -> None:
        """Tell a client whose id no longer opens, so that it registers again."""
        if not _names_a_document(client_id):
            self._registered(client_id)

    def redirect_for(self, client: RegisteredClient, asked: str) -> str:
        """Where to send the browser back. Raises `OAuthError` if it is not listed."""
        if not asked and len(client.redirect_uris) == 1:
            asked = client.redirect_uris[0]
        if _without_port(asked) not in map(_without_port, client.redirect_uris):
            raise OAuthError(
                "invalid_request",
                "The redirect_uri is not one that the app has listed.",
            )
        self._check_scheme(asked)
        return asked

    def _registered(self, client_id: str) -> RegisteredClient:
        opened = self._signer.open(client_id)
        if opened is None:
            raise OAuthError(
                "invalid_client",
                "This server does not know the app. Remove the server from the app, "
                "and add it again.",
            )
        (_, name, uris), _ = opened
        return RegisteredClient(name, uris)

    async def _published(self, url: str) -> RegisteredClient:
        metadata = _read(await self._documents.get(url), "invalid_client")
        name = _shown(metadata.client_name or "")
        if metadata.client_id != url or not name or not metadata.redirect_uris:
            raise OAuthError(
                "invalid_client",
                "The app's metadata document needs a client_name, redirect_uris, and "
                "its own URL as client_id.",
            )
        method = metadata.token_endpoint_auth_method or "none"
        if "none" not in (method, *metadata.token_endpoint_auth_methods_supported):
            raise OAuthError(
                "invalid_client",
                "This server takes only the token_endpoint_auth_method none.",
            )
        return RegisteredClient(name, metadata.redirect_uris, urlsplit(url).netloc)

    def _check_scheme(self, uri: str) -> None:
        if len(uri) > MAX_URL_LENGTH or not self._is_allowed(uri):
            schemes = ", ".join(["https", *sorted(self._schemes)])
            raise OAuthError(
                "invalid_redirect_uri",
                "A redirect URI must have no fragment, and be http on localhost, "
                f"127.0.0.1 or [::1], or have one of the schemes: {schemes}.",
            )

    def _is_allowed(self, uri: str) -> bool:
        well_formed = _URI.fullmatch(uri)
        if well_formed is None:
            return False
        if well_formed[1] == "https" or _LOOPBACK.match(uri):
            return web_address(uri) is not None
        # Brackets belong to IPv6 addresses, and stray ones stop `urlsplit`.
        return well_formed[1] in self._schemes and not {"[", "]"} & set(uri)


def is_on_this_device(uri: str) -> bool:
    """Whether an allowed redirect URI leads to a local program, not a web site."""
    if uri.startswith("https:"):
        return is_loopback(urlsplit(uri).hostname or "")
    return True


def _names_a_document(client_id: str) -> bool:
    return client_id.startswith("https://")


def _without_port(uri: str) -> str:
    """A program on the person's device listens on whichever port is free."""
    loopback = _LOOPBACK.match(uri)
    if loopback is None:
        return uri
    return loopback[1] + uri[loopback.end() :]


def _read(body: bytes, error_code: str) -> _Metadata:
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"), type=_Metadata)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        problem = "The app's metadata is not JSON of the shape that RFC 7591 gives."
        raise OAuthError(error_code, problem) from None


def _shown(name: str) -> str:
    """On one line, and without the characters that hide or reorder text."""
    spaced = " ".join(name.split())
    return "".join(filter(str.isprintable, spaced))[:MAX_NAME_LENGTH].strip()
