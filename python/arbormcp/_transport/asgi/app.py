"""The ASGI application: routes, guards and authentication in front of the MCP endpoint."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import anyio
import msgspec

from arbormcp._core.engine.engine import Engine
from arbormcp._transport.config import HTTPConfig
from arbormcp._wire.errors import Error, Refusal
from arbormcp._wire.principal import Principal

from .endpoint import Endpoint
from .exchange import Disconnected, Exchange, Receive, Rejection, Scope, Send
from .gate import Gate
from .guards import Guards

PATH = "/mcp"
METADATA_PATH = "/.well-known/oauth-protected-resource"
AUTH_TIMEOUT = 30.0

Lifecycle = Callable[[], AbstractAsyncContextManager[object]]


class App:
    """A plain ASGI application. Under a host that runs ASGI lifespan, it starts and stops its server."""

    def __init__(
        self,
        config: HTTPConfig,
        *,
        loopback: bool,
        engine: Callable[[], Engine | None],
        running: Lifecycle,
    ) -> None:
        self._gate = Gate(config)
        self._guards = Guards(config, loopback=loopback)
        self._sessions = config.sessions
        self._engine = engine
        self._running = running
        self._endpoint: Endpoint | None = None
        self._failed = False

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """For a host application that mounts this one: `Starlette(..., lifespan=app.lifespan)`."""
        self._failed = False
        try:
            async with self._running():
                yield
        except Error:
            self._failed = True
            raise

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._follow_lifespan(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        exchange = Exchange(scope, receive, send)
        try:
            await self._route(scope, exchange)
        except Rejection as rejection:
            await exchange.reject(rejection)
        except Refusal as refusal:
            await exchange.reject(Rejection(refusal.code, refusal.message))
        except Disconnected:
            pass

    async def _route(self, scope: Scope, exchange: Exchange) -> None:
        method, path, headers = scope["method"], scope["path"], exchange.raw_headers
        if path != PATH:
            # Mounted at /mcp the endpoint is the mount itself; mounted elsewhere it is below it.
            root = scope.get("root_path", "").rstrip("/")
            path = path.removeprefix(root).rstrip("/") or (PATH if root else "/")
        if path in (
            "/healthz",
            "/readyz",
        ):  # before the guards: probes come by IP address
            if path == "/readyz" and self._current_endpoint().engine.draining:
                raise Rejection(503, "The server is shutting down.")
            return await exchange.answer(200, b'{"status":"ok"}')
        exchange.fields += self._guards.check(headers)
        if (
            method == "OPTIONS"
            and b"origin" in headers
            and b"access-control-request-method" in headers
        ):
            exchange.fields += self._guards.preflight(headers)
            return await exchange.answer(204, b"")
        if path != PATH:
            if self._gate.oauth is None or not (path + "/").startswith(
                METADATA_PATH + "/"
            ):
                raise Rejection(404, f"Nothing is here. The MCP endpoint is {PATH}.")
            return await exchange.answer(
                200, msgspec.json.encode(self._gate.oauth._metadata())
            )

        endpoint = self._current_endpoint()
        if not self._gate.open:
            exchange.principal = self._gate.by_key(
                exchange
            ) or await self._authenticate(exchange, endpoint.engine)
            headers.pop(
                b"authorization", None
            )  # so that no handler can pass the caller's token on
        if method == "POST" and endpoint.engine.group is not None:
            await endpoint.post(exchange, None)
        elif method == "POST":
            await _post_unstarted(endpoint, exchange)
        elif method == "GET":
            await endpoint.get(exchange)
        elif method == "DELETE":
            await endpoint.delete(exchange)
        else:
            raise Rejection(
                405, "Send MCP messages by POST.", (b"allow", b"GET, POST, DELETE")
            )

    async def _authenticate(self, exchange: Exchange, engine: Engine) -> Principal:
        with anyio.move_on_after(AUTH_TIMEOUT):
            return await self._gate.by_authenticator(exchange, engine.threads)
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
                "The server has parts that need starting, and nothing has started it. Give the host "
                "application its lifespan: mcp_app = server.http_app(); "
                "Starlette(..., lifespan=mcp_app.lifespan).",
            )
        if self._endpoint is None or self._endpoint.engine is not engine:
            self._endpoint = Endpoint(engine, self._gate, sessions=self._sessions)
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


async def _post_unstarted(endpoint: Endpoint, exchange: Exchange) -> None:
    """With no serving scope to borrow, the request brings its own."""
    refused = None
    async with anyio.create_task_group() as group:
        try:
            await endpoint.post(exchange, group.start_soon)
        except (Rejection, Disconnected) as error:
            refused = error
    if refused is not None:
        raise refused
