"""What `OAuth` and `Login` share: bearer tokens, and what clients are told of them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from msgspec import Struct

from arbormcp._store.broadcasts import Broadcasts
from arbormcp._support.tables import BoundedDict
from arbormcp._support.urls import RESOURCE_PATH
from arbormcp._wire.errors import UNAVAILABLE, Refusal, StartupError, missing_extra
from arbormcp._wire.messages import Json
from arbormcp._wire.principal import OFFLINE_ACCESS, Principal, scope_set

from .hooks import Hooks, call_unhosted
from .urls import application_url

if TYPE_CHECKING:
    from arbormcp._pages.signed_in import SignedInPages

MAX_TOKEN_LENGTH = 16_384
MAX_CACHED_TOKENS = 10_000
RETRY_AFTER = 5

# Scopes that are a matter between a client and its issuer.
OPENID_SCOPES = frozenset({"openid", "profile", "email", OFFLINE_ACCESS})

CallHook = Callable[[Callable[..., Any], Any], Awaitable[Any]]
Endpoint = Callable[[Any, Any, Any], Awaitable[None]]  # a plain ASGI application


class Hosting(Struct, frozen=True):
    """What a running server lends to those who authenticate for it."""

    hooks: Hooks
    broadcasts: Broadcasts
    state_keys: Sequence[str]
    declared_scopes: Callable[[], Collection[str]]
    server_name: str
    pages: "SignedInPages"
    record: Callable[..., None]  # `Observer.record`, for the audit log
    end_streams: Callable[[Callable[[Principal], bool]], None]  # of those who match


class TokenCache:
    """The principals of the tokens seen lately, by the tokens' fingerprints."""

    def __init__(self) -> None:
        self._entries: BoundedDict[bytes, tuple[Principal, float]] = BoundedDict(
            MAX_CACHED_TOKENS
        )

    def recall(self, digest: bytes) -> Principal | None:
        principal, until = self._entries.get(digest, (None, 0.0))
        if time.time() < until:
            return principal
        return None

    def remember(self, digest: bytes, principal: Principal, until: float) -> None:
        self._entries[digest] = principal, until

    def forget(self, matches: Callable[[Principal], bool]) -> None:
        for digest, (principal, _) in tuple(self._entries.items()):
            if matches(principal):
                del self._entries[digest]


class ProtectedResource(ABC):
    """An authenticator that tells clients where to get a token, by RFC 9728."""

    def __init__(
        self,
        resource: str,
        *,
        scopes: Collection[str] = (),
        advertise: Collection[str] | None = None,
        scope_prefix: str = "",
    ) -> None:
        self._resource = resource
        self._scopes = scope_set(scopes) - {OFFLINE_ACCESS}
        self._scope_prefix = scope_prefix
        self._advertise: frozenset[str] | None = None
        if advertise is not None:
            self._advertise = scope_set(advertise)

    def __init_subclass__(cls) -> None:
        # The server skips `__call__` for a token that it has seen, and would so skip
        # any check that a subclass added.
        if getattr(cls, "__final__", False):
            raise TypeError(
                "OAuth and Login cannot be subclassed. Add checks of your own with "
                "OAuth's grants= or verify=, or with Login's allow=."
            )

    async def __call__(self, headers: Mapping[str, str]) -> Principal | None:
        """Who sent these headers, or None if they hold no valid token.

        Raises `RPCError`: 403 if the token lacks the scopes that all need, and 503 if
        the issuer or the store is needed and out of reach. Cancelling it harms no
        other caller.
        """
        return await self._authenticate(headers, call_unhosted)

    def _remembers(self) -> bool:
        """Whether `_recall` gives what calling it would."""
        return True

    @abstractmethod
    def _recall(self, digest: bytes) -> Principal | None:
        """Without waiting: whose token this is, if it is known to be good."""

    @abstractmethod
    async def _authenticate(
        self, headers: Mapping[str, str], call: CallHook
    ) -> Principal | None:
        """Who is calling. `call` runs the user's functions."""

    @abstractmethod
    def _authorization_server(self, root_path: str) -> str:
        """Where clients get their tokens."""

    def _metadata(self, root_path: str = "", declared: Collection[str] = ()) -> Json:
        metadata: Json = {
            "resource": self._resource,
            "authorization_servers": [self._authorization_server(root_path)],
            "bearer_methods_supported": ["header"],
        }
        scopes = self._scopes_to_request(self._advertised(declared))
        if scopes:
            metadata["scopes_supported"] = scopes
        return metadata

    def _metadata_url(self, root_path: str) -> str:
        base_url = application_url(self._resource, root_path)
        # The standard place lies outside a mount, and outside a gateway's prefix.
        if urlsplit(base_url).path:
            return base_url + RESOURCE_PATH
        url = urlsplit(self._resource)
        return url._replace(path=RESOURCE_PATH + url.path.rstrip("/")).geturl()

    def _advertised(self, declared: Collection[str]) -> Collection[str]:
        """All by default: a tool stays hidden from a client that never asks for it."""
        if self._advertise is None:
            return declared
        return self._advertise

    def _scopes_to_request(self, scopes: Collection[str]) -> list[str]:
        """`scopes` and those that every token needs, as the issuer spells them."""
        wanted = self._scopes.union(scopes) - {OFFLINE_ACCESS}
        return sorted({self._prefixed(scope) for scope in wanted})

    def _prefixed(self, scope: str) -> str:
        if scope in OPENID_SCOPES or scope.startswith(self._scope_prefix):
            return scope
        return self._scope_prefix + scope


class AuthorizationServer(ProtectedResource):
    """An authenticator that grants its own tokens, and so has endpoints and records."""

    @abstractmethod
    def _check_start(self, *, has_state_key: bool, lacks_store: bool) -> None:
        """Raise `StartupError` if the server is short of something that this needs."""

    @abstractmethod
    def _start(self, hosting: Hosting) -> None:
        """Begin a run."""

    @abstractmethod
    def _endpoint(self, path: str) -> Endpoint | None:
        """What to serve to anyone at this path."""

    @abstractmethod
    def _note_mount(self, root_path: str) -> None:
        """Learn where the application is mounted, for the links to its pages."""

    @abstractmethod
    def _is_own_form(self, path: str, origin: bytes) -> bool:
        """Whether it is a browser that sends a form from one of our own pages."""


def bearer_token(headers: Mapping[str, str]) -> str | None:
    """The token in the `Authorization` header, if it has the shape of one."""
    words = headers.get("authorization", "").split()
    if len(words) != 2 or words[0].lower() != "bearer":
        return None
    token = words[1]
    if len(token) > MAX_TOKEN_LENGTH or not token.isascii():
        return None
    return token


def fingerprint(token: bytes) -> bytes:
    """A token's hash. Tables keyed by it reveal no token, in memory or by timing."""
    return sha256(token).digest()


def unavailable(problem: str) -> Refusal:
    """A 503, which unlike a 401 does not make the client throw its token away."""
    details = {"retryAfter": RETRY_AFTER}
    return Refusal(UNAVAILABLE, f"{problem} Retry shortly.", details)


def require_oauth_extra(feature: str) -> None:
    """Raise `StartupError` unless PyJWT is installed with its cryptography."""
    try:
        import jwt
    except ImportError:
        raise StartupError(missing_extra(feature, "oauth")) from None
    if not jwt.algorithms.has_crypto:
        raise StartupError(missing_extra(feature, "oauth"))
