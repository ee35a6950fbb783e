"""Serves a request on uvicorn with one task and one write, where ASGI takes two each.

An ASGI application has to answer before it returns. So a call, whose handler may never
return, needs a task beside its request's. Here the request's task is ours, and is lent
to the call. The reply is sent by whatever concludes the call: its task, or its timer.
"""

import copy
from asyncio import current_task
from collections.abc import Coroutine
from contextvars import copy_context
from io import BytesIO
from typing import Any

from arbormcp._log.logger import get_logger
from arbormcp._support.tracebacks import log_incident
from arbormcp._support.tuning import LARGE_MESSAGE_BYTES
from arbormcp._transport.asgi.exchange import JSON_TYPE, HTTPExchange

from .uvicorn_protocol import MendedProtocol

Work = Coroutine[Any, Any, None]

log = get_logger("arbormcp")


class UsualHead:
    """The head of a JSON reply, with `%d` for its length. uvicorn writes it for us."""

    template = b""
    default_headers: object = None  # uvicorn replaces them when the date changes.

    def renew(self, cycle: Any) -> None:
        rehearsal = copy.copy(cycle)
        rehearsal.transport = written = BytesIO()
        headers = [JSON_TYPE, (b"content-length", b"0")]
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        next(rehearsal.send(start).__await__(), None)
        self.template = written.getvalue().replace(b"length: 0", b"length: %d")
        self.default_headers = cycle.default_headers


class LendingProtocol(MendedProtocol):
    """One connection. A uvicorn with no `_start_asgi_task` serves it by plain ASGI."""

    usual_head = UsualHead()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # A reply may start the next request, or resume reading. Those run in copies
        # of this, so that neither sees or keeps a handler's context variables.
        self.context = copy_context()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.cycle = None  # type: ignore[assignment]  # The two refer to each other.

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        exchange = LendingExchange(cycle.scope, cycle.receive, cycle.send)
        exchange.protocol, exchange.cycle = self, cycle
        exchange.start_task(app._serve(exchange))


class LendingExchange(HTTPExchange):
    """One request."""

    protocol: LendingProtocol
    cycle: Any  # uvicorn's record of the request and its response.
    _task: Any  # The one that owes the response. uvicorn waits for it at shutdown.

    def start_task(self, work: Work) -> None:
        protocol = self.protocol
        protocol.context.copy().run(protocol.loop.create_task, self._respond_by(work))

    def whole_body(self) -> bytes | None:
        cycle = self.cycle
        if cycle.more_body or cycle.waiting_for_100_continue or cycle.disconnected:
            return None
        body, cycle.body = bytes(cycle.body), b""
        cycle.message_event.clear()
        self._body_ended = True
        return body

    def lend_task(self) -> bool:
        self.protocol.tasks.discard(self._task)
        self._task = None
        return True

    def finish_apart(self, status: int, reply: bytes | None) -> None:
        cycle, protocol = self.cycle, self.protocol
        if (
            status != 200
            or not (reply and self._takes_json and cycle.keep_alive)
            or (self.fields or self._streaming or self._watching)
            or len(reply) > LARGE_MESSAGE_BYTES  # A copy costs more than a write.
            or (cycle.flow.write_paused or cycle.transport.is_closing())
        ):
            return self.start_task(self.finish(status, reply))
        head = protocol.usual_head
        if head.default_headers is not cycle.default_headers:
            head.renew(cycle)
        response = head.template % len(reply) + reply
        # uvicorn takes it all for a body. Writing is not paused, so it does not wait.
        self._finished = cycle.response_started = True
        cycle.expected_content_length = len(response)
        sending = cycle.send({"type": "http.response.body", "body": response})
        protocol.context.copy().run(next, sending.__await__(), None)

    async def _respond_by(self, work: Work) -> None:
        tasks = self.protocol.tasks
        task = self._task = current_task(self.protocol.loop)
        tasks.add(self._task)
        try:
            await work
        except Exception as error:
            log_incident(log, error)
        finally:
            if self._task is task:  # It was not lent.
                tasks.discard(self._task)
                self._task = None
                await self._end_response()

    async def _end_response(self) -> None:
        """Leave no client waiting for a response that has failed."""
        cycle = self.cycle
        if not (cycle.response_started or cycle.transport.is_closing()):
            await cycle.send_500_response()
        elif not cycle.response_complete:
            cycle.transport.close()
