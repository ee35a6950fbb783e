"""`MCP_TRACE`: every JSON-RPC message in and out, and each repair, as JSON Lines."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from arbormcp._core.call.call import Call, Deliver
from arbormcp._core.call.peer import Peer
from arbormcp._core.methods.extension import Extension
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Tool
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import redact
from arbormcp._native import BATCH, ERROR, FAULT, NOTIFICATION, RESULT
from arbormcp._wire.ambient import current_call
from arbormcp._wire.messages import Json, present

from .arguments import REDACTED, call_without_secrets, decoded, repairs, without_secrets
from .outputs import Output, json_line
from .record import callers_text, guarded

if TYPE_CHECKING:
    from arbormcp._native import Frame

FORMAT = 1
MAX_STRANGERS = 1000

Begin = Callable[[Call, Deliver], None]

log = get_logger("arbormcp")


class WireTrace(Extension):
    """A trace that cannot be written is logged, and holds up no call."""

    name = "The trace"

    def __init__(self, run: ServerRun, output: Output) -> None:
        self._tools = run.registry.tools
        self._output = output
        self._is_failing = False
        self._strangers = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._output.close()

    def watch(self, peer: Peer) -> None:
        """Trace what is sent to this client besides replies."""
        if peer.tap is None:
            peer.tap = partial(guarded, self.message, _client(peer))

    def begin(self, proceed: Begin, call: Call, deliver: Deliver) -> None:
        """A route's request is no JSON-RPC, and a task's call is on no wire."""
        if not call.is_mcp or call.detached:
            return proceed(call, deliver)

        def trace_and_deliver(call: Call, reply: bytes | None) -> None:
            if reply is not None:
                guarded(self._replied, call, reply)
            deliver(call, reply)

        guarded(self._received, call)
        proceed(call, trace_and_deliver)

    def _received(self, call: Call) -> None:
        if call.kind != BATCH:  # Its members come one by one.
            self.watch(call.peer)
            frame = call.kind, call.id, call.method, call.body
            self.message(_client(call.peer), "in", frame)

    def _replied(self, call: Call, reply: bytes) -> None:
        if call.kind != BATCH or call.error is not None:
            self.message({**_client(call.peer), "id": call.log_id}, "out", reply)

    def rejected(self, peer: Peer, request: str, status: int, reason: str) -> None:
        """Only the first of strangers' are kept, since they could fill the disk."""
        if peer.principal is None:
            self._strangers += 1
            if self._strangers > MAX_STRANGERS:
                return
        http = {"request": callers_text(request), "status": status, "reason": reason}
        self._write({**_client(peer), "rejected": redact(http)})

    def repaired(self, call: Call, sent: bytes, used: dict[str, Any]) -> None:
        assert call.definition is not None
        about = {**_client(call.peer), "id": call.log_id, "name": call.name}
        for repair in repairs(decoded(sent), used, call.definition.arguments.schema):
            self._write({**about, "repair": repair})

    def message(self, about: Json, direction: str, message: "bytes | Frame") -> None:
        """`about` says who is at the other end."""
        document = decoded(message) if isinstance(message, bytes) else _whole(message)
        if isinstance(document, dict):
            self._mask(document, about.get("server"))
        self._write({**about, "direction": direction, "message": redact(document)})

    def _mask(self, document: Json, server: str | None) -> None:
        """What the redactor cannot tell from a name or a shape."""
        for part in document.get("params"), document.get("result"):
            if isinstance(part, dict) and "requestState" in part:
                part["requestState"] = REDACTED  # It holds the user's answers.
        params = document.get("params")
        if isinstance(params, dict) and "arguments" in params:
            sent = params["arguments"]
            masked = self._without_secrets(params.get("name"), sent, server)
            # An object that came as text is shown so, since that is what went wrong.
            was_text = isinstance(sent, str) and not isinstance(masked, str)
            params["arguments"] = (
                json_line(masked).decode()[:-1] if was_text else masked
            )

    def _without_secrets(self, name: object, sent: Any, server: str | None) -> Any:
        call = current_call.get()
        if server and isinstance(call, Call) and isinstance(call.definition, Tool):
            # The remote server knows it by another name.
            return without_secrets(sent, call.definition.arguments.schema)
        if server and f"{server}_{name}" in self._tools:
            name = f"{server}_{name}"
        return call_without_secrets(name, sent, self._tools)

    def _write(self, fields: Json) -> None:
        head = {"format": FORMAT, "time": datetime.now(UTC), "pid": os.getpid()}
        try:
            self._output.write(json_line(head | fields))
        except OSError as error:
            if not self._is_failing:
                log.warning(
                    "MCP_TRACE cannot be written, and lacks messages: %s", error
                )
            self._is_failing = True
        else:
            self._is_failing = False


def _client(peer: Peer) -> Json:
    return present(principal=peer.owner or None, connection=peer.key)


def _whole(frame: "Frame") -> Any:
    kind, id, method, body = frame
    if kind == FAULT:
        return f"[not a JSON-RPC message] {method}"
    if kind == BATCH:
        return [_whole(member) for member in body]
    head: Json = {"jsonrpc": "2.0"}
    if kind != NOTIFICATION:
        head["id"] = id
    if kind in (RESULT, ERROR):
        return {**head, "result" if kind == RESULT else "error": decoded(body)}
    return {**head, "method": method, "params": decoded(body)}
