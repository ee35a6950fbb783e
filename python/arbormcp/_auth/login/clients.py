"""Who the clients are, and where a browser may be sent back to them."""

import re
import time
from collections.abc import Collection
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from arbormcp._auth.issuer import KeySet
from arbormcp._auth.urls import web_address
from arbormcp._oauth.token_endpoint import PRIVATE_KEY_JWT, PUBLIC
from arbormcp._pages.layout import one_line
from arbormcp._support.documents import decode_text
from arbormcp._support.signing import Signer, random_id
from arbormcp._support.urls import is_loopback
from arbormcp._wire.messages import Json

from .documents import Documents
from .records import NEVER
from .web import OAuthError

UNNAMED = "an unnamed app"
MAX_NAME_LENGTH = 100
MAX_URL_LENGTH = 2048  # also of all the redirects of one registration
MAX_KEY_SET_BYTES = 16 * 1024

T = TypeVar("T")

_LOOPBACK = re.compile(
    r"(http://(?:127\.0\.0\.1|\[::1\]|localhost))(?::\d+)?(?=[/?]|$)"
)
_URI = re.compile(r"([a-z][a-z0-9+.-]*):[\w.~:/?\[\]@!$&'()*+,;=%-]+", re.ASCII)


class RegisteredClient(Struct, frozen=True):
    """What is known of a client, from its id or its metadata document."""

    name: str  # empty if it has none that shows
    redirect_uris: list[str]
    publisher: str | None = None  # the host of its document
    must_sign: bool = False  # It authenticates with `private_key_jwt` alone.


class _Metadata(Struct):
    """What a client says of itself, by RFC 7591."""

    redirect_uris: list[str] = []
    client_id: str | None = None
    client_name: str | None = None
    token_endpoint_auth_method: str | None = None
    token_endpoint_auth_methods_supported: list[str] = []
    jwks: KeySet | None = None
    jwks_uri: str | None = None


class Redirects(Struct, frozen=True):
    """The operator's rules for redirect URIs. With `listed`, there are no others."""

    schemes: Collection[str]
    listed: Collection[str] | None = None

    def is_safe(self, uri: str) -> bool:
        well_formed = _URI.fullmatch(uri)
        if well_formed is None or len(uri) > MAX_URL_LENGTH:
            return False
        if well_formed[1] == "https" or _LOOPBACK.match(uri):
            return web_address(uri) is not None
        # Brackets belong to IPv6 addresses, and stray ones stop `urlsplit`.
        return well_formed[1] in self.schemes and not {"[", "]"} & set(uri)

    def check_safe(self, uri: str) -> None:
        if not self.is_safe(uri):
            schemes = ", ".join(["https", *sorted(self.schemes)])
            raise OAuthError(
                "invalid_redirect_uri",
                "A redirect URI must have no fragment, and be http on localhost, "
                f"127.0.0.1 or [::1], or have one of the schemes: {schemes}.",
            )

    def check_listed(self, *uris: str) -> None:
        """Raise `OAuthError` unless the operator allows at least one of them."""
        if self.listed is None:
            return
        if set(map(_without_port, self.listed)).isdisjoint(map(_without_port, uris)):
            raise OAuthError(
                "invalid_redirect_uri",
                "This server lets sign-ins return only to the apps that its operator "
                "has listed, and this is not one of them.",
            )


class Clients:
    """Nothing is stored: a client's id is a signed record, or a document's URL."""

    def __init__(
        self, signer: Signer, redirects: Redirects, documents: Documents | None
    ) -> None:
        self._signer = signer
        self._redirects = redirects
        self._documents = documents
        self.takes_documents = documents is not None

    def register(self, body: bytes) -> Json:
        """The answer to a request for registration. Raises `OAuthError`."""
        metadata = _read(body, _Metadata, "invalid_client_metadata")
        uris = metadata.redirect_uris
        if not uris or sum(len(uri) + 3 for uri in uris) > MAX_URL_LENGTH:
            raise OAuthError(
                "invalid_redirect_uri",
                f"Give redirect_uris, of at most {MAX_URL_LENGTH} characters in all.",
            )
        for uri in uris:
            self._redirects.check_safe(uri)
        # Hosts register a URI for each of their editions, and use one.
        self._redirects.check_listed(*uris)
        name = one_line(metadata.client_name or "", MAX_NAME_LENGTH)
        # The random part keeps two registrations from sharing their tokens.
        client_id = self._signer.seal([random_id(8), name, uris], NEVER)
        return {
            "client_id": client_id,
            "client_id_issued_at": int(time.time()),
            "client_name": name or UNNAMED,
            "redirect_uris": uris,
            "token_endpoint_auth_method": "none",
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
        }

    async def find(self, client_id: str) -> RegisteredClient:
        """Raises `OAuthError` if there is no such client."""
        if names_a_document(client_id):
            return await self._published(client_id)
        return self._registered(client_id)

    async def keys_of(self, client_id: str) -> list[Json]:
        """The public keys that a client's metadata document gives or points to."""
        if not names_a_document(client_id):
            return []
        metadata = await self._document(client_id)
        if metadata.jwks is not None:
            return metadata.jwks.keys
        if self._documents is None or not names_a_document(metadata.jwks_uri or ""):
            return []
        body = await self._documents.get(str(metadata.jwks_uri), MAX_KEY_SET_BYTES)
        return _read(body, KeySet, "invalid_client").keys

    def check_known(self, client_id: str) -> None:
        """Tell a client whose id no longer opens, so that it registers again."""
        if not names_a_document(client_id):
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
        self._redirects.check_safe(asked)
        self._redirects.check_listed(asked)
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
        metadata = await self._document(url)
        method = metadata.token_endpoint_auth_method or PUBLIC
        methods = {method, *metadata.token_endpoint_auth_methods_supported}
        has_keys = metadata.jwks is not None or metadata.jwks_uri is not None
        if PUBLIC not in methods and not (PRIVATE_KEY_JWT in methods and has_keys):
            raise OAuthError(
                "invalid_client",
                "This server takes the token_endpoint_auth_method none, or "
                "private_key_jwt with jwks or a jwks_uri.",
            )
        return RegisteredClient(
            one_line(metadata.client_name or "", MAX_NAME_LENGTH),
            metadata.redirect_uris,
            publisher=urlsplit(url).netloc,
            must_sign=PUBLIC not in methods,
        )

    async def _document(self, url: str) -> _Metadata:
        if self._documents is None:
            problem = (
                "This server takes no metadata documents. The app has to register."
            )
            raise OAuthError("invalid_client", problem)
        metadata = _read(await self._documents.get(url), _Metadata, "invalid_client")
        if metadata.client_id != url or not one_line(metadata.client_name or "", 2):
            raise OAuthError(
                "invalid_client",
                "The app's metadata document needs a client_name, and its own URL as "
                "client_id.",
            )
        return metadata


def is_on_this_device(uri: str) -> bool:
    """Whether an allowed redirect URI leads to a local program, not a web site."""
    if uri.startswith("https:"):
        return is_loopback(urlsplit(uri).hostname or "")
    return True


def names_a_document(client_id: str) -> bool:
    return client_id.startswith("https://")


def _without_port(uri: str) -> str:
    """A program on the person's device listens on whichever port is free."""
    loopback = _LOOPBACK.match(uri)
    if loopback is None:
        return uri
    return loopback[1] + uri[loopback.end() :]


def _read(body: bytes, shape: type[T], error_code: str) -> T:
    try:
        return msgspec.json.decode(decode_text(body), type=shape)
    except (msgspec.DecodeError, ValueError, RecursionError):
        problem = "The app's metadata is not JSON of the shape that RFC 7591 gives."
        raise OAuthError(error_code, problem) from None
