"""Streamable HTTP: what POST, GET and DELETE mean at the MCP endpoint."""

from collections.abc import Callable
from functools import partial

import anyio
from anyio.lowlevel import checkpoint

from arbormcp._core.call.call import Call, Session
from arbormcp._core.call.in_flight import timed
from arbormcp._core.engine.engine import Engine
from arbormcp._native import REQUEST, parse
from arbormcp._support.settings import MIB
from arbormcp._wire import errors
from arbormcp._wire.errors import Refusal
from arbormcp._wire.revisions import LEGACY, UNSTATED_HTTP

from .exchange import Exchange, Rejection
from .gate import Gate

# Watching for a disconnect takes a task, so only calls that last this long get one.
WATCH_AFTER = 0.1
# Over all request bodies that are still arriving.
MAX_ARRIVING_BYTES = 256 * MIB

_LEGACY = {version.encode(): revision for version, revision in LEGACY.items()}
_STATELESS_STATUS = {
    errors.METHOD_NOT_FOUND: 404,
    errors.HEADER_MISMATCH: 400,
    errors.CAPABILITY_REQUIRED: 400,
    errors.UNSUPPORTED_VERSION: 400,
}

Spawn = Callable[..., object]


class Endpoint:
    def __init__(self, engine: Engine, gate: Gate, *, sessions: bool) -> None:
        self.engine = engine
        self._gate = gate
        self._sessions = sessions
        self._unwatched: dict[Exchange, Call] = {}
        self._sweeping = False
        self._arriving = 0

    async def post(self, exchange: Exchange, spawn: Spawn | None) -> None:
        """`spawn` starts a task when the engine has no scope of its own."""
        engine, limits = self.engine, self.engine.limits
        call = reply = None
        with (
            anyio.CancelScope() as scope
        ):  # one for both steps: a scope costs as much as a call
            body = await timed(self._read_body(exchange), scope, limits.body_timeout)
            if not scope.cancel_called:
                call = Call(engine, exchange, parse(body, limits.max_body_bytes))
                initializing = call.kind == REQUEST and call.method == "initialize"
                self._place(exchange, resume=not initializing)
                on_wait = partial(self._watch_later, exchange, call, spawn)
                try:
                    reply = await engine.in_flight.run(
                        call, engine.dispatch(call), scope, on_wait
                    )
                except BaseException:
                    call.muted = (
                        call.muted or not scope.cancel_called
                    )  # the host has given up on the request
                    raise
                finally:
                    self._unwatched.pop(exchange, None)
        if call is None:
            raise Rejection(
                408,
                f"The body did not arrive within {limits.body_timeout:g} s (MCP_BODY_TIMEOUT).",
            )
        reply = engine.conclude(call, reply)

        if call.error is not None:
            status = self._error_status(exchange, call, call.error)
        else:
            status = (
                200 if reply or (call.kind == REQUEST and exchange.streams) else 202
            )
            if initializing and self._sessions and exchange.session is not None:
                token = engine.sessions.token(exchange.session, exchange.owner)
                exchange.fields.append((b"mcp-session-id", token.encode()))
        # Requests that came together are all computed before any is written, which keeps CPU caches warm.
        await checkpoint()
        await exchange.finish(status, reply)

    async def get(self, exchange: Exchange) -> None:
        session = self._session_of(exchange, "The event stream")
        if not exchange.streams:
            raise Rejection(406, "GET opens an event stream. Accept text/event-stream.")
        self.engine.subscriptions.check(exchange)
        async with anyio.create_task_group() as group:
            group.start_soon(exchange.watch, group.cancel_scope.cancel)
            group.start_soon(exchange.open_stream)
            await self.engine.subscriptions.follow(exchange, session)()
            group.cancel_scope.cancel()
        await exchange.finish(200, None)

    async def delete(self, exchange: Exchange) -> None:
        session = self._session_of(exchange, "DELETE")
        await self.engine.sessions.set("ended", session, "1")
        await self.engine.broadcasts.emit("ended", session.key)
        await exchange.answer(200, b"")

    def _place(self, exchange: Exchange, *, resume: bool) -> None:
        """Read what the headers say of the request's era and session."""
        headers = exchange.raw_headers
        version = headers.get(b"mcp-protocol-version", b"").strip()
        exchange.presumed = _LEGACY.get(version) if version else UNSTATED_HTTP
        exchange.claims_stateless = exchange.presumed is None
        token = headers.get(b"mcp-session-id", b"").strip()
        if token and resume and self._sessions and not exchange.claims_stateless:
            exchange.session = self.engine.sessions.resume(
                token.decode("latin-1"), exchange.owner
            )
            if exchange.session is None:
                raise Rejection(
                    404,
                    "The session has ended, or was signed with another MCP_STATE_KEY. Initialize again.",
                )
            exchange.key = exchange.session.key

    def _session_of(self, exchange: Exchange, what: str) -> Session:
        self._place(exchange, resume=True)
        if exchange.session is None:
            message = f"{what} needs the Mcp-Session-Id that initialize gave. Other messages go by POST."
            raise Rejection(405, message, (b"allow", b"POST"))
        return exchange.session

    async def _read_body(self, exchange: Exchange) -> bytes:
        limits = self.engine.limits
        declared = exchange.raw_headers.get(b"content-length", b"")[:20]
        oversized = declared.isdigit() and int(declared) > limits.max_body_bytes
        chunks, size = [], 0
        try:
            while not oversized:
                chunk, ended = await exchange.next_chunk()
                chunks.append(chunk)
                size += len(chunk)
                self._arriving += len(chunk)
                oversized = size > limits.max_body_bytes
                if ended and not oversized:
                    return b"".join(chunks)
                if self._arriving > max(MAX_ARRIVING_BYTES, 2 * limits.max_body_bytes):
                    raise Rejection(
                        503,
                        "Too many large requests are arriving at once.",
                        (b"retry-after", b"1"),
                    )
        finally:
            self._arriving -= size
        raise Rejection(
            413,
            f"The body is larger than {limits.max_body_bytes:,} bytes (MCP_MAX_BODY_BYTES).",
        )

    def _error_status(
        self, exchange: Exchange, call: Call, error: errors.RPCError
    ) -> int:
        if isinstance(error, Refusal):
            exchange.fields += self._gate.advice(error)
            return error.code
        if not call.accepted:
            return 400
        # To a client with a session, 404 would mean that the session is lost.
        return (
            _STATELESS_STATUS.get(error.code, 200) if call.revision.stateless else 200
        )

    def _watch_later(self, exchange: Exchange, call: Call, spawn: Spawn | None) -> None:
        if spawn is not None:
            spawn(exchange.watch, partial(_disconnected, call))
            return
        self._unwatched[exchange] = call
        if not self._sweeping:
            self._sweeping = True
            self.engine.spawn(self._sweep)

    async def _sweep(self) -> None:
        while self._unwatched:
            seen = tuple(self._unwatched)
            await anyio.sleep(WATCH_AFTER)
            for exchange in seen:
                if (call := self._unwatched.pop(exchange, None)) is not None:
                    self.engine.spawn(exchange.watch, partial(_disconnected, call))
        self._sweeping = False


def _disconnected(call: Call) -> None:
    """Before 2026-07-28, leaving is not cancelling."""
    if call.revision.stateless and call.kind == REQUEST:
        call.cancel()
