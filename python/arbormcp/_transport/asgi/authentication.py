"""Decides who an HTTP request is from, and tells those it refuses what to do next."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from arbormcp._auth.bearer import (
    AuthorizationServer,
    Hosting,
    ProtectedResource,
    fingerprint,
)
from arbormcp._auth.environment import login_from_environment, oauth_from_environment
from arbormcp._auth.hooks import Hooks
from arbormcp._auth.keys import APIKey, Verifier
from arbormcp._core.engine.engine import Engine
from arbormcp._core.methods.extension import HTTPRoute
from arbormcp._http.headers import secrets_in
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import touch_secrets
from arbormcp._support.tracebacks import log_incident
from arbormcp._transport.config import HTTPConfig
from arbormcp._wire.errors import Refusal, StartupError
from arbormcp._wire.messages import Json
from arbormcp._wire.principal import SHARED_KEY_NAME, Principal

from .exchange import Fields, HTTPExchange, Rejection

SHORTEST_SOUND_KEY = 16
# Proxies refuse a response whose headers are large.
MAX_CHALLENGE_SCOPE = 2048

# What may stand between a header's quotation marks.
_QUOTABLE = " !#$%&'()*+,/:;<=>?@[]^`{|}"

# By a secret's fingerprint: whose it is, and its number if they have several. The audit
# log gets that number, since a hash would let its reader test guesses.
_KeyTable = dict[bytes, tuple[Principal, int | None]]

log = get_logger("arbormcp.auth")


class RequestAuthenticator:
    """Finds a request's principal by API key, token or the user's own functions.

    Raises `StartupError` if it has none of those, unless authentication is disabled.
    """

    # Of the present run.
    _engine: Engine
    _hooks: Hooks

    def __init__(self, config: HTTPConfig, file_keys: Sequence[APIKey]) -> None:
        self.open = config.auth_disabled
        given = _authenticators(config)
        if not (given or file_keys or self.open):
            raise StartupError(
                "HTTP needs authentication. Set MCP_API_KEY to a secret that clients "
                "send as a bearer token, or MCP_OAUTH_ISSUER and MCP_OAUTH_AUDIENCE, "
                "or MCP_LOGIN_PROVIDER, or, behind a gateway, MCP_AUTH_DISABLED=true."
            )
        # Kept, since a key is masked in the log only while it exists.
        self._api_keys = [one for one in given if isinstance(one, APIKey)]
        self._keys: _KeyTable = {}
        self.prepare_file_keys(file_keys)()
        self._others = [one for one in given if not isinstance(one, APIKey)]
        resources = [one for one in given if isinstance(one, ProtectedResource)]
        self.oauth = next(iter(resources), None)  # the one that clients are sent to
        self._login = _only_login(given)
        # A token may skip the queue only if no function of the user's comes before
        # its authenticator, since that function could answer otherwise.
        self._remembering: list[ProtectedResource] = []
        for one in self._others:
            if not isinstance(one, ProtectedResource) or not one._remembers():
                break
            self._remembering.append(one)

    def prepare_file_keys(self, keys: Sequence[APIKey]) -> Callable[[], None]:
        """What makes these the keys of the config files. Raises `StartupError`."""
        if keys and self.open:
            raise StartupError(
                "MCP_AUTH_DISABLED is set, and the config file has keys. Remove one."
            )
        table = _key_table([*self._api_keys, *keys])
        return lambda: setattr(self, "_keys", table)

    @property
    def has_login(self) -> bool:
        return self._login is not None

    def check_start(self, *, has_state_key: bool, lacks_store: bool) -> None:
        """Raise `StartupError` if an authenticator needs what the server lacks."""
        if self._login is not None:
            self._login._check_start(
                has_state_key=has_state_key, lacks_store=lacks_store
            )

    def start(self, engine: Engine) -> None:
        """Serve this run of the server from now on."""
        if getattr(self, "_engine", None) is engine:
            return
        self._engine = engine
        self._hooks = Hooks(engine.threads)
        if self._login is not None:
            hosting = Hosting(
                hooks=self._hooks,
                broadcasts=engine.broadcasts,
                state_keys=engine.keys,
                declared_scopes=self._declared,
                server_name=engine.options.name,
                pages=engine.services.signed_in_pages,
                record=engine.services.observer.record,
                end_streams=engine.subscriptions.end_for,
            )
            self._login._start(hosting)

    def route(self, path: str) -> HTTPRoute | None:
        """The sign-in endpoint at this path, if there is one."""
        endpoint = self._login._endpoint(path) if self._login else None
        if endpoint is None:
            return None
        return HTTPRoute(lambda peer, *asgi: endpoint(*asgi), public=True)

    def is_own_form(self, path: str, exchange: HTTPExchange) -> bool:
        """Whether the request comes from one of `Login`'s pages, by its Origin."""
        if self._login is None:
            return False
        return self._login._is_own_form(path, exchange.raw_headers.get(b"origin", b""))

    def by_key(self, exchange: HTTPExchange) -> Principal | None:
        """Without waiting: the holder of an API key, or of a token seen before."""
        authorization = exchange.raw_headers.get(b"authorization", b"")
        if authorization[:7].lower() != b"bearer ":
            return None
        digest = fingerprint(authorization[7:].strip())
        if found := self._keys.get(digest):
            holder, exchange.secret_number = found
            return holder
        for resource in self._remembering:
            principal = resource._recall(digest)
            if principal is not None:
                return principal
        return None

    async def by_authenticator(self, exchange: HTTPExchange) -> Principal:
        """Ask each authenticator in turn. Raises `Rejection` if all pass."""
        headers = exchange.headers
        if self._login is not None:
            # Each worker comes here before a person's first call.
            self._login._note_mount(_root_path(exchange))
        for authenticator in self._others:
            try:
                principal = await self._ask(authenticator, headers)
            except Refusal as refusal:
                advice = self.advice(refusal, exchange)
                raise Rejection(refusal.code, refusal.message, *advice) from None
            except Exception as error:
                raise _incident(error, headers) from None
            if principal is not None:
                return principal
        raise self._refusal(exchange)

    def metadata(self, exchange: HTTPExchange) -> Json | None:
        """The protected-resource metadata, if there is an issuer to name."""
        if self.oauth is None:
            return None
        return self.oauth._metadata(_root_path(exchange), self._declared())

    def advice(self, refusal: Refusal, exchange: HTTPExchange) -> Fields:
        """The headers that tell a refused client what to do next."""
        details = refusal.data or {}
        if "requiredScopes" in details:
            needed = set(details["requiredScopes"])
            # Some clients ask for just what they are told, and would lose the rest.
            if isinstance(self.oauth, AuthorizationServer) and exchange.principal:
                needed.update(exchange.principal.scopes)
            return [self._challenge(exchange, "insufficient_scope", needed)]
        if "retryAfter" in details:
            return [(b"retry-after", b"%d" % details["retryAfter"])]
        return []

    def _declared(self) -> set[str]:
        """The scopes of all that this server has been told to serve."""
        is_served = self._engine.catalog.selects
        return {
            scope
            for definition in self._engine.registry.all()
            if definition.scopes and is_served(definition)
            for scope in definition.scopes
        }

    async def _ask(
        self, authenticator: Verifier, headers: Mapping[str, str]
    ) -> Principal | None:
        call = self._hooks.call
        if isinstance(authenticator, ProtectedResource):
            return await authenticator._authenticate(headers, call)
        principal = await call(authenticator, headers)
        if not isinstance(principal, Principal | None):
            kind = type(principal).__name__
            raise TypeError(f"An authenticator returned a {kind}, not a Principal")
        return principal

    def _refusal(self, exchange: HTTPExchange) -> Rejection:
        scopes: Collection[str] = ()
        hint = "Send the credentials that this server's operator gave you."
        if self.oauth is not None:
            scopes = self.oauth._advertised(self._declared())
            issuer = self.oauth._authorization_server(_root_path(exchange))
            hint = f"Send an access token from {issuer} in the Authorization header."
        elif self._keys:
            key = "your API key"
            if any(one.id == SHARED_KEY_NAME for one, _ in self._keys.values()):
                key += ", or the server's (MCP_API_KEY),"
            hint = f"Send {key} in the Authorization header, as a bearer token."
        words = exchange.raw_headers.get(b"authorization", b"").split()
        if not words or words[0].lower() != b"bearer":
            status, error, problem = 401, "", "Authentication is required."
        elif len(words) != 2 and self.oauth is not None:
            status, error = 400, "invalid_request"
            problem = "The Authorization header is malformed."
        else:
            status, error, problem = 401, "invalid_token", "The token is not valid."
        challenge = self._challenge(exchange, error, scopes)
        return Rejection(status, f"{problem} {hint}", challenge)

    def _challenge(
        self, exchange: HTTPExchange, error: str, scopes: Collection[str]
    ) -> tuple[bytes, bytes]:
        """A `WWW-Authenticate` header, by RFC 6750 and RFC 9728."""
        details = {"realm": "mcp", "error": error, "scope": " ".join(sorted(scopes))}
        if self.oauth is not None:
            details["scope"] = " ".join(self.oauth._scopes_to_request(scopes))
            details["resource_metadata"] = self.oauth._metadata_url(
                _root_path(exchange)
            )
        too_long = len(details["scope"]) > MAX_CHALLENGE_SCOPE
        if too_long and error != "insufficient_scope":
            del details["scope"]  # the client then reads them in the metadata
        text = ", ".join(
            f'{name}="{quote(value, _QUOTABLE)}"'
            for name, value in details.items()
            if value
        )
        return b"www-authenticate", f"Bearer {text}".encode()


def _authenticators(config: HTTPConfig) -> list[Any]:
    """Those given in code, and then those that the environment adds."""
    given: list[Any] = [config.auth]
    if isinstance(config.auth, Sequence):
        given = [*config.auth]
    if not all(isinstance(one, APIKey) or callable(one) for one in given):
        raise StartupError(
            "`auth=` takes APIKey, OAuth and Login objects, and functions from headers "
            "to a Principal."
        )
    if config.api_key is not None:
        given.append(APIKey(SHARED_KEY_NAME, config.api_key))
    if config.auth_disabled:
        return given
    if not any(isinstance(one, AuthorizationServer) for one in given):
        given.append(login_from_environment())
    given.append(oauth_from_environment(given))
    return [one for one in given if one is not None]


def _only_login(given: Sequence[Any]) -> AuthorizationServer | None:
    logins = [one for one in given if isinstance(one, AuthorizationServer)]
    if len(logins) > 1:
        raise StartupError("A server can have only one Login.")
    return next(iter(logins), None)


def _root_path(exchange: HTTPExchange) -> str:
    """Where the application is mounted."""
    return str(exchange.scope.get("root_path", "")).rstrip("/")


def _key_table(keys: Sequence[APIKey]) -> _KeyTable:
    holders: _KeyTable = {}
    totals = Counter(key._principal.id for key in keys)
    seen: Counter[str] = Counter()
    for key in keys:
        principal = key._principal
        seen[principal.id] += 1
        number = seen[principal.id] if totals[principal.id] > 1 else None
        holder, _ = holders.setdefault(fingerprint(key._key), (principal, number))
        if holder != principal:
            raise StartupError(
                f"The API keys {holder.id!r} and {principal.id!r} have the same value."
            )
        if len(key._key) < SHORTEST_SOUND_KEY:
            log.warning(
                "The API key %r is short enough to guess. Give it %d random characters "
                "or more, as `openssl rand -hex 32` does",
                principal.id,
                SHORTEST_SOUND_KEY,
            )
    return holders


def _incident(error: Exception, headers: Mapping[str, str]) -> Rejection:
    """Log the exception, and give the caller only its id."""
    touch_secrets(secrets_in(headers.items()))  # the exception may quote them
    incident = log_incident(log, error)
    return Rejection(
        500, f"Authentication failed with an internal error (incident {incident})."
    )
