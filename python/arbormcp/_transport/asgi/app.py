"""The ASGI application: paths, guards and authentication, in front of the endpoint."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import anyio
import msgspec

from arbormcp._auth.keys import APIKey
from arbormcp._core.engine.engine import Engine
from arbormcp._core.methods.extension import HTTPRoute
from arbormcp._support.urls import RESOURCE_PATH
from arbormcp._transport.config import HTTPConfig
from arbormcp._wire.errors import Error, Refusal, StartupError
from arbormcp._wire.principal import Principal

from .authentication import RequestAuthenticator
from .endpoint import Endpoint
from .exchange import (
    BufferedExchange,
    Disconnected,
    HTTPExchange,
    Receive,
    Rejection,
    Scope,
    Send,
)
from .guards import HostAndOriginCheck
from .paths import Paths

AUTH_TIMEOUT = 30.0

_PROBES = "/healthz", "/readyz"

Lifecycle = Callable[[], AbstractAsyncContextManager[object]]


class App:
    """A plain ASGI application. ASGI lifespan events start and stop its server."""

    def __init__(
        self,
        config: HTTPConfig,
        *,
        loopback: bool,
        engine: Callable[[], Engine | None],
        running: Lifecycle,
        file_keys: Sequence[APIKey] = (),
        streams: bool = True,
    ) -> None:
        self._authenticator = RequestAuthenticator(config, file_keys)
        self._host_check = HostAndOriginCheck(config, loopback=loopback)
        oauth = self._authenticator.oauth
        self._paths = Paths(config.path, oauth._resource if oauth else None)
        self._exchange = HTTPExchange if streams else BufferedExchange
        self._sessions = config.sessions
        self._engine = engine
        self._running = running
        self._endpoint: Endpoint | None = None
        self._failed = False
        self._is_retiring = False

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """Runs the server for a host: `Starlette(..., lifespan=app.lifespan)`.

        Raises `StartupError`. Leaving it, or cancelling it, shuts the server down.
        """
        self._failed = False
        try:
            async with self._running():
                self._check_routes(self._engine())
                yield
        except Error:
            self._failed = True
            raise

    def _check_routes(self, engine: Engine | None) -> None:
        """Raise `StartupError` for a route on a path of signing in, or a bad rule."""
        if engine is None or self._authenticator.oauth is None:
            return
        self._authenticator.start(engine)  # Only then does it know its paths.
        for route in engine.registry.tables["route"].values():
            if self._is_metadata(route.path) or self._authenticator.route(route.path):
                raise StartupError(
                    f"The route {route.name!r} is on a path that the server needs "
                    "for signing in. Choose another path."
                )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._follow_lifespan(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        await self._serve(self._exchange(scope, receive, send))

    async def _serve(self, exchange: HTTPExchange) -> None:
        scope = exchange.scope
        method = scope["method"]
        if self._is_retiring and scope["http_version"] == "1.1":
            exchange.fields += [(b"connection", b"close")]
        try:
            if scope["path"] not in self._paths.direct:
                path = self._own_path(exchange)
                if path is not None:
                    return await self._serve_other(method, path, exchange)
            exchange.fields += self._host_check.check(exchange.raw_headers)
            if method == "OPTIONS" and _is_preflight(exchange):
                return await self._answer_preflight(exchange)
            endpoint = self._current_endpoint()
            if not self._authenticator.open:
                await self._identify(exchange)
            if method == "POST":
                await endpoint.post(exchange)
            elif method == "GET":
                await endpoint.get(exchange)
            elif method == "DELETE":
                await endpoint.delete(exchange)
            else:
                allowed = b"allow", b"GET, POST, DELETE"
                raise Rejection(405, "Send MCP messages by POST.", allowed)
        except Rejection as rejection:
            await self._reject(exchange, rejection)
        except Refusal as refusal:
            await self._reject(exchange, Rejection(refusal.code, refusal.message))
        except Disconnected:
            pass

    async def _reject(self, exchange: HTTPExchange, rejection: Rejection) -> None:
        engine = None if self._failed else self._engine()
        if engine is not None and self._own_path(exchange) not in _PROBES:
            engine.services.observer.rejected(
                exchange, exchange.scope, rejection.status, str(rejection)
            )
        await exchange.reject(rejection)

    def _own_path(self, exchange: HTTPExchange) -> str | None:
        """None for the endpoint."""
        engine = None if self._failed else self._engine()
        if engine is not None:
            self._authenticator.start(engine)  # Only then does it know its paths.

        def is_own(path: str) -> bool:
            is_sign_in = self._is_metadata(path) or self._authenticator.route(path)
            return path in _PROBES or bool(is_sign_in)

        def has_route(path: str) -> bool:
            return bool(engine and engine.http_route(exchange.scope["method"], path))

        return self._paths.resolve(exchange, is_own=is_own, has_route=has_route)

    async def _answer_probe(self, path: str, exchange: HTTPExchange) -> None:
        if path == "/readyz":
            reason = await self._current_endpoint().engine.why_unready()
            if reason is not None:
                raise Rejection(503, reason)
        await exchange.answer(200, b'{"status":"ok"}')

    async def _answer_preflight(self, exchange: HTTPExchange) -> None:
        exchange.fields += self._host_check.preflight(exchange.raw_headers)
        await exchange.answer(204, b"")

    async def _serve_other(
        self, method: str, path: str, exchange: HTTPExchange
    ) -> None:
        """Any path but the endpoint's."""
        if path in _PROBES:  # Before the guards, since probes come by IP address.
            return await self._answer_probe(path, exchange)
        headers = exchange.raw_headers
        own_form = self._authenticator.is_own_form(path, exchange)
        try:
            exchange.fields += self._host_check.check(headers, own_origin=own_form)
        except Rejection:
            route = self._custom_route(method, path)
            if route is None or route.guarded:
                raise
            if self._authenticator.open and not route.public:
                raise  # It counts on credentials, which a web page would lack.
            return await self._serve_route(route, exchange)
        if method == "OPTIONS" and _is_preflight(exchange):
            return await self._answer_preflight(exchange)
        if self._is_metadata(path):
            self._current_endpoint()  # The metadata names the scopes of this run.
            metadata = self._authenticator.metadata(exchange)
            return await exchange.answer(200, msgspec.json.encode(metadata))
        route = self._custom_route(method, path)
        if route is None:
            raise self._not_found(path, exchange.scope)
        await self._serve_route(route, exchange)

    def _not_found(self, path: str, scope: Scope) -> Rejection:
        root, endpoint = scope.get("root_path", "").rstrip("/"), self._paths.endpoint
        if root:
            endpoint = root + self._paths.mounted
        if path != "/sse":
            return Rejection(404, f"Nothing is here. The MCP endpoint is {endpoint}.")
        return Rejection(
            410,
            "The HTTP+SSE transport is not served. "
            f"Connect to {endpoint} with the Streamable HTTP transport.",
        )

    def _is_metadata(self, path: str) -> bool:
        is_below = f"{path}/".startswith(f"{RESOURCE_PATH}/")
        return is_below and self._authenticator.oauth is not None

    async def _serve_route(self, route: HTTPRoute, exchange: HTTPExchange) -> None:
        endpoint = self._current_endpoint()
        bodies = endpoint.bodies
        if route.public:
            bodies = endpoint.public_bodies
        elif not self._authenticator.open:
            await self._identify(exchange)
        try:
            await exchange.delegate_to(route, await bodies.read(exchange))
        except Refusal as refusal:
            advice = self._authenticator.advice(refusal, exchange)
            raise Rejection(refusal.code, refusal.message, *advice) from None

    def _custom_route(self, method: str, path: str) -> HTTPRoute | None:
        if self._engine() is None:
            return None
        engine = self._current_endpoint().engine
        return self._authenticator.route(path) or engine.http_route(method, path)

    async def _identify(self, exchange: HTTPExchange) -> None:
        principal = self._authenticator.by_key(exchange)
        exchange.principal = principal or await self._authenticate(exchange)
        # So that no handler can pass the caller's token on.
        exchange.raw_headers.pop(b"authorization", None)

    async def _authenticate(self, exchange: HTTPExchange) -> Principal:
        with anyio.move_on_after(AUTH_TIMEOUT):
            return await self._authenticator.by_authenticator(exchange)
        raise Rejection(
            503,
            f"Authentication took longer than {AUTH_TIMEOUT:g} s.",
            (b"retry-after", b"1"),
        )

    def _current_endpoint(self) -> Endpoint:
        if self._failed:
            raise Rejection(
                503,
                "The server failed to start, or has crashed. Its log has the cause.",
            )
        engine = self._engine()
        if engine is None:
            raise Rejection(
                503,
                "The server has parts that need starting, and nothing has started it. "
                "Give the host application its lifespan: mcp_app = server.http_app(); "
                "Starlette(..., lifespan=mcp_app.lifespan).",
            )
        if self._endpoint is None or self._endpoint.engine is not engine:
            self._authenticator.start(engine)
            self._endpoint = Endpoint(
                engine, self._authenticator, sessions=self._sessions
            )
        return self._endpoint

    async def _follow_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        phase = "startup"
        try:
            async with self.lifespan():
                await send({"type": "lifespan.startup.complete"})
                phase = "shutdown"
                await receive()
        except Error as error:
            await send({"type": f"lifespan.{phase}.failed", "message": str(error)})
        else:
            await send({"type": "lifespan.shutdown.complete"})


def _is_preflight(exchange: HTTPExchange) -> bool:
    headers = exchange.raw_headers
    return b"origin" in headers and b"access-control-request-method" in headers
