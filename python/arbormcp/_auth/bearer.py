"""What `OAuth` and `Login` share: bearer tokens, and what clients are told of them."""

import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from arbormcp._store.broadcasts import Broadcasts
from arbormcp._wire.errors import StartupError, missing_extra
from arbormcp._wire.principal import Principal, scope_set

from .hooks import Hooks
from .urls import application_url

METADATA_PATH = "/.well-known/oauth-protected-resource"
MAX_TOKEN_LENGTH = 16_384
MAX_CACHED_TOKENS = 10_000

# Scopes that are a matter between a client and its issuer.
OFFLINE_ACCESS = "offline_access"
OPENID_SCOPES = frozenset({"openid", "profile", "email", OFFLINE_ACCESS})

Json = dict[str, Any]
CallHook = Callable[[Callable[..., Any], Any], Awaitable[Any]]
Endpoint = Callable[[Any, Any, Any], Awaitable[None]]  # a plain ASGI application


class Hosting(Struct, frozen=True):
    """What a running server lends to those who authenticate for it."""

    hooks: Hooks
    broadcasts: Broadcasts
    state_keys: Sequence[str]
    declared_scopes: Callable[[], Collection[str]]
    server_name: str


class TokenCache:
    """The principals of the tokens seen lately, by the tokens' fingerprints."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, tuple[Principal, float]] = OrderedDict()

    def recall(self, digest: bytes) -> Principal | None:
        principal, until = self._entries.get(digest, (None, 0.0))
        if time.time() < until:
            return principal
        return None

    def remember(self, digest: bytes, principal: Principal, until: float) -> None:
        self._entries[digest] = principal, until
        if len(self._entries) > MAX_CACHED_TOKENS:
            self._entries.popitem(last=False)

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

    def _is_stock(self) -> bool:
        """False for a user's subclass with a `__call__` of its own, which must run."""
        return type(self).__call__.__module__.startswith("arbormcp.")

    def _remembers(self) -> bool:
        """Whether `_recall` gives what calling it would."""
        return self._is_stock()

    @abstractmethod
    async def __call__(self, headers: Mapping[str, str]) -> Principal | None:
        """Who sent these headers, or None if they hold no valid token."""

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
        if root_path:  # the standard place lies outside the mount
            return application_url(self._resource, root_path) + METADATA_PATH
        url = urlsplit(self._resource)
        return url._replace(path=METADATA_PATH + url.path.rstrip("/")).geturl()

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
    """One that grants its own tokens, and so has endpoints and keeps records."""

    @abstractmethod
    def _check_start(self, *, has_state_key: bool, lacks_store: bool) -> None:
        """Raise `StartupError` if the server is short of something that this needs."""

    @abstractmethod
    def _start(self, hosting: Hosting) -> Mapping[str, Endpoint]:
        """Begin a run. Gives the endpoints to serve to anyone, by path."""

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
    """Tables are keyed by this: they hold no secret, and their timing tells of none."""
    return sha256(token).digest()


def require_oauth_extra(feature: str) -> None:
    """Raise `StartupError` unless PyJWT is installed with its cryptography."""
    try:
        import jwt
    except ImportError:
        raise StartupError(missing_extra(feature, "oauth")) from None
    if not jwt.algorithms.has_crypto:
        raise StartupError(missing_extra(feature, "oauth"))
