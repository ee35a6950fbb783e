"""Streamable HTTP: what POST, GET and DELETE mean at the MCP endpoint."""

from functools import partial

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Session
from arbormcp._core.engine.engine import Engine
from arbormcp._native import NOTIFICATION, REQUEST, parse
from arbormcp._wire import errors
from arbormcp._wire.errors import Refusal
from arbormcp._wire.revisions import LEGACY, UNSTATED_HTTP

from .authentication import RequestAuthenticator
from .bodies import BodyReader
from .exchange import HTTPExchange, Rejection

# Watching for a disconnect takes a task, so only calls that last this long get one.
WATCH_AFTER = 0.1

_LEGACY = {version.encode(): revision for version, revision in LEGACY.items()}
_LEGACY[b""] = UNSTATED_HTTP
_STATELESS_STATUS = {
    errors.METHOD_NOT_FOUND: 404,
    errors.HEADER_MISMATCH: 400,
    errors.CAPABILITY_REQUIRED: 400,
    errors.UNSUPPORTED_VERSION: 400,
}


class Endpoint:
    """The MCP endpoint of one run."""

    def __init__(
        self, engine: Engine, authenticator: RequestAuthenticator, *, sessions: bool
    ) -> None:
        self.engine = engine
        self.bodies = BodyReader(engine)
        # Apart, so that strangers cannot use up the room of those who are let in.
        self.public_bodies = BodyReader(engine)
        self._authenticator = authenticator
        self._sessions = sessions
        self._unwatched: dict[HTTPExchange, Call] = {}
        self._sweeping = False

    async def post(self, exchange: HTTPExchange) -> None:
        engine = self.engine
        body = await self.bodies.read(exchange)
        call = Call(
            engine.services, exchange, parse(body, engine.limits.max_body_bytes)
        )
        initializing = call.method == "initialize" and call.kind == REQUEST
        self._read_version_and_session(exchange, resume=not initializing)
        if engine.loop is None:
            reply = await self._respond_unstarted(exchange, call)
        elif exchange.lend_task():
            self._watch_later(exchange, call)
            engine.in_flight.begin(call, partial(self._deliver, exchange))
            return await engine.in_flight.run(call, engine.dispatch)
        else:
            self._watch_later(exchange, call)
            try:
                reply = await engine.respond(call)
            finally:
                self._unwatched.pop(exchange, None)
        await exchange.finish(self._status(exchange, call, reply), reply)

    def _deliver(self, exchange: HTTPExchange, call: Call, reply: bytes | None) -> None:
        self._unwatched.pop(exchange, None)
        exchange.finish_apart(self._status(exchange, call, reply), reply)

    def _status(self, exchange: HTTPExchange, call: Call, reply: bytes | None) -> int:
        """It also adds the headers that go with the status."""
        if call.error is not None:
            return self._error_status(exchange, call, call.error)
        if not reply and not (call.kind == REQUEST and exchange.streams):
            return 202
        if call.method == "initialize" and self._sessions and exchange.session:
            token = self.engine.sessions.token(exchange.session, exchange.owner)
            exchange.fields.append((b"mcp-session-id", token.encode()))
        return 200

    async def get(self, exchange: HTTPExchange) -> None:
        if exchange.is_buffered:
            message = "This host cannot stream. Send MCP messages by POST."
            raise Rejection(405, message, (b"allow", b"POST, DELETE"))
        session = self._session_of(exchange, "The event stream")
        if not exchange.streams:
            raise Rejection(406, "GET opens an event stream. Accept text/event-stream.")
        self.engine.subscriptions.check(exchange)
        self.engine.services.observer.watch(exchange)
        # What `visible=` functions are asked with, for each change.
        frame = NOTIFICATION, None, "resources/subscribe", b"{}"
        call = Call(self.engine.services, exchange, frame)
        async with anyio.create_task_group() as group:
            group.start_soon(exchange.watch, group.cancel_scope.cancel)
            group.start_soon(exchange.open_stream)
            await self.engine.subscriptions.follow(call, session)()
            group.cancel_scope.cancel()
        await exchange.finish(200, None)

    async def delete(self, exchange: HTTPExchange) -> None:
        session = self._session_of(exchange, "DELETE")
        await self.engine.sessions.end(session)
        await exchange.answer(200, b"")

    def _read_version_and_session(
        self, exchange: HTTPExchange, *, resume: bool
    ) -> None:
        """Read what the headers say of the request's era and session."""
        headers = exchange.raw_headers
        version = headers.get(b"mcp-protocol-version", b"").strip()
        exchange.presumed = _LEGACY.get(version)
        exchange.claims_stateless = exchange.presumed is None
        token = headers.get(b"mcp-session-id", b"").strip()
        if token and resume and self._sessions and not exchange.claims_stateless:
            exchange.session = self.engine.sessions.resume(
                token.decode("latin-1"), exchange.owner
            )
            if exchange.session is None:
                raise Rejection(
                    404,
                    "The session has ended, or was signed with another MCP_STATE_KEY. "
                    "Initialize again.",
                )
            exchange.key = exchange.session.key

    def _session_of(self, exchange: HTTPExchange, what: str) -> Session:
        self._read_version_and_session(exchange, resume=True)
        if exchange.session is None:
            message = (
                f"{what} needs the Mcp-Session-Id that initialize gave. "
                "Other messages go by POST."
            )
            raise Rejection(405, message, (b"allow", b"POST"))
        return exchange.session

    def _error_status(
        self, exchange: HTTPExchange, call: Call, error: errors.RPCError
    ) -> int:
        if isinstance(error, Refusal):
            exchange.fields += self._authenticator.advice(error, exchange)
            return error.code
        if not call.accepted:
            return 400
        if not call.revision.stateless:  # 404 would mean that the session is lost.
            return 200
        return _STATELESS_STATUS.get(error.code, 200)

    async def _respond_unstarted(
        self, exchange: HTTPExchange, call: Call
    ) -> bytes | None:
        """With no serving scope to borrow, the request brings its own."""
        reply = None

        async def watch() -> None:
            await anyio.sleep(WATCH_AFTER)
            await exchange.watch(partial(self._disconnected, call))

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            reply = await self.engine.respond(call)
            group.cancel_scope.cancel()
        return reply

    def _watch_later(self, exchange: HTTPExchange, call: Call) -> None:
        self._unwatched[exchange] = call
        if not self._sweeping:
            self._sweeping = True
            self.engine.spawn(self._sweep)

    async def _sweep(self) -> None:
        """Start watching for a disconnect on each call that has lasted a while."""
        # It lasts a round even with nothing to do, or each quick call would start one.
        while self._sweeping:
            seen = tuple(self._unwatched)
            await anyio.sleep(WATCH_AFTER)
            for exchange in seen:
                call = self._unwatched.pop(exchange, None)
                if call is not None:
                    self.engine.spawn(exchange.watch, partial(self._disconnected, call))
            self._sweeping = bool(self._unwatched)

    def _disconnected(self, call: Call) -> None:
        """Before 2026-07-28, leaving is not cancelling."""
        if call.revision.stateless and call.kind == REQUEST:
            self.engine.in_flight.stop(call)
        else:
            self.engine.session_asker.abandon_stream(call.peer)
