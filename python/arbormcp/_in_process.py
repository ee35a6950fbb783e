"""Carries a client's messages to a server in the same process and event loop."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from functools import partial

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.inbox import Frame, Inbox
from arbormcp._client.negotiation import Handshake
from arbormcp._client.pending_request import PendingRequest
from arbormcp._core.engine.engine import Engine
from arbormcp._core.methods.handshake import capabilities, identity
from arbormcp._loops.tasks import ContextTask, background
from arbormcp._native import parse
from arbormcp._server.server import Server
from arbormcp._support.callables import Function
from arbormcp._transport.memory import Connection
from arbormcp._wire.errors import INTERNAL_ERROR, RPCError
from arbormcp._wire.principal import Principal
from arbormcp._wire.revisions import NEWEST

Attach = Callable[[Inbox], AbstractAsyncContextManager[Engine]]

# The server has applied its own limit to what it sends.
_ANY_SIZE = 2**40

_sending: ContextVar[PendingRequest | None] = ContextVar(
    "arbormcp.request", default=None
)


class InProcessTransport:
    """A call runs from its caller's task, so cancelling that cancels the handler.

    Args:
        attach: Holds an engine for as long as the connection lasts.
        raise_errors: Raise a handler's masked exception in its caller.
    """

    has_headers = False
    may_stay_silent = False
    has_session = True

    _inbox: Inbox
    _peer: Connection

    def __init__(
        self,
        label: str,
        attach: Attach,
        *,
        principal: Principal | None = None,
        overrides: Mapping[Function, Function] | None = None,
        raise_errors: bool = False,
    ) -> None:
        self.label = label
        self._attach = attach
        self._principal = principal
        self._overrides = overrides
        self._raise_errors = raise_errors
        self._unmasked: dict[PendingRequest, BaseException] = {}

    @asynccontextmanager
    async def connected(self, inbox: Inbox) -> AsyncIterator[None]:
        self._inbox = inbox
        async with self._attach(inbox) as engine:
            self._peer = Connection(
                engine,
                self._deliver,
                principal=self._principal,
                overrides=self._overrides,
                on_masked_error=self._keep_unmasked,
            )
            try:
                yield
            finally:
                self._peer.close()

    async def round_trip(self, pending: PendingRequest) -> Frame:
        pending.sent = True
        token = _sending.set(pending)
        try:
            reply = await pending.interruptibly(
                partial(self._peer.exchange, pending.message)
            )
        finally:
            _sending.reset(token)
            unmasked = self._unmasked.pop(pending, None)
        if unmasked is not None:
            raise unmasked
        if reply is None:
            raise RPCError(INTERNAL_ERROR, "The request ended without a reply.")
        return parse(reply, _ANY_SIZE)

    async def send(self, message: bytes) -> None:
        if self._inbox.failure is not None:
            raise ConnectionFailed(str(self._inbox.failure))
        await self._peer.exchange(message)

    async def open_stream(self) -> bool:
        return True  # The server delivers everything.

    def kill(self) -> None:
        """There is no process to end."""

    def handshake(self) -> Handshake | None:
        """What `server/discover` would tell, so traces show only the calls made."""
        engine = self._peer.engine
        options = engine.services.options
        if not options.instructions and any(
            one.remotes for one in engine.node.family()
        ):
            return None  # Only a request can fetch the mounted servers' instructions.
        return Handshake(
            NEWEST,
            capabilities=capabilities(engine.catalog, NEWEST),
            server_info=identity(options, NEWEST),
            instructions=options.instructions,
        )

    def _source(self) -> PendingRequest | None:
        """The request on whose behalf the server is running, if it is one of ours."""
        pending = _sending.get()
        if pending is not None and self._inbox.open.get(pending.id) is pending:
            return pending
        return None

    async def _deliver(self, message: bytes) -> None:
        await self._inbox.receive(parse(message, _ANY_SIZE), self._source())

    def _keep_unmasked(self, error: BaseException) -> None:
        pending = self._source()
        if self._raise_errors and pending is not None:
            self._unmasked[pending] = error


class _Run:
    """A run of a server that clients began. It lasts until the last of them leaves."""

    def __init__(self, server: Server) -> None:
        self.held = ContextTask(server.running())
        self.clients = 0


_runs: dict[Server, _Run] = {}


@asynccontextmanager
async def joined(server: Server, inbox: Inbox) -> AsyncIterator[Engine]:
    """The server's engine, which is started if need be. Raises `StartupError`."""
    run = _runs.get(server)
    while run is not None and not run.clients:  # Its last client is just leaving.
        await run.held.finished.wait()
        if _runs.get(server) is run:
            del _runs[server]
        run = _runs.get(server)
    if run is None and server._launcher.engine is not None:
        yield server._launcher.engine
        return
    if run is None:
        run = _runs[server] = _Run(server)
    run.clients += 1
    try:
        await run.held.opened()
        engine = server._launcher.engine
        if engine is None:
            raise ConnectionFailed(f"{server.name} has stopped.")
        async with background() as group:
            group.start_soon(_report_stop, server, run, inbox)
            yield engine
    finally:
        run.clients -= 1
        if not run.clients:
            await _end(server, run)


async def _report_stop(server: Server, run: _Run, inbox: Inbox) -> None:
    await run.held.finished.wait()
    inbox.end(f"{server.name} has stopped.")


async def _end(server: Server, run: _Run) -> None:
    """Raises what made the server crash, if it did."""
    try:
        await run.held.close()
    finally:
        if _runs.get(server) is run:
            del _runs[server]


async def handle_as(
    server: Server, principal: Principal, message: bytes
) -> bytes | None:
    """`Server.handle`, for a caller who may use only what `principal` may."""
    engine = server._launcher.engine
    if engine is None:
        raise ConnectionFailed(f"{server.name} has stopped.")
    return await Connection(engine, principal=principal).exchange(message)
