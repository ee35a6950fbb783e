"""The in-process transport: `Server.handle`, the test client and LangChain's tools."""

from collections.abc import Awaitable, Callable, Mapping

from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Peer
from arbormcp._core.engine.engine import Engine
from arbormcp._declare.injection import stand_ins
from arbormcp._native import parse
from arbormcp._support.callables import Function
from arbormcp._support.signing import random_id
from arbormcp._wire.principal import Principal


class Connection(Peer):
    """One client of a running engine, in the same process and event loop.

    Args:
        deliver: Gets the server's notifications and requests, in the task of the call
            that sends them, whose `current_call` names it. Without it there are none.
        principal: Who is calling. With none, the caller is trusted as on stdio.
        overrides: Providers to run in the place of others.
        on_masked_error: Sees each exception that the client gets an incident for.
    """

    key: str

    def __init__(
        self,
        engine: Engine,
        deliver: Callable[[bytes], Awaitable[None]] | None = None,
        *,
        principal: Principal | None = None,
        overrides: Mapping[Function, Function] | None = None,
        on_masked_error: Callable[[BaseException], None] | None = None,
    ) -> None:
        self.engine = engine
        self.key = random_id()
        self.principal = principal
        self.streams = deliver is not None
        self.overrides = stand_ins(overrides or {})
        self._deliver = deliver
        self._on_masked_error = on_masked_error

    def exchange(self, message: bytes) -> Awaitable[bytes | None]:
        """The reply to one message, if it has one. Cancelling this cancels the call."""
        engine = self.engine
        frame = parse(message, engine.limits.max_body_bytes)
        return engine.respond(Call(engine.services, self, frame))

    def close(self) -> None:
        """End the session's stream and its open questions."""
        self.engine.end_session(self.key)

    async def send(self, message: bytes) -> None:
        if self.tap is not None:
            self.tap("out", message)
        if self._deliver is not None:
            await self._deliver(message)

    def on_masked_error(self, error: BaseException) -> None:
        if self._on_masked_error is not None:
            self._on_masked_error(error)
