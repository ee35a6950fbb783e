"""The handlers of remote definitions. They run behind the same gate as any other."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct, field

from arbormcp._client.connection import Connection
from arbormcp._client.errors import ConnectionFailed, TimedOut
from arbormcp._client.messages import Json
from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import RerunHandler
from arbormcp._declare.definitions import Tool
from arbormcp._wire.ambient import current_call
from arbormcp._wire.errors import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    UNSUPPORTED_VERSION,
    Refusal,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import WireResult
from arbormcp._wire.params import NO_META, PREFIX, Complete, Located
from arbormcp._wire.revisions import NEWEST_LEGACY

from . import results
from .arguments import encoded
from .rejoining import Rejoining
from .relay import Relay
from .results import Members, ToolReply
from .suspended_calls import Parking
from .upstream import Upstream

T = TypeVar("T")

# These are about our own request. A caller would take them to be about its own.
_OF_THIS_HOP = (401, HEADER_MISMATCH, UNSUPPORTED_VERSION)
_SENT_IN_ROUND = "remote-sent"


class _Envelope(Struct, gc=False):
    meta: dict[str, Raw] | None = field(default=None, name="_meta")


_read_envelope = msgspec.json.Decoder(_Envelope).decode


class Forwarder:
    """Sends the current call to one server. `on_links` hears of the URIs in results."""

    def __init__(
        self,
        upstream: Upstream,
        parking: Parking,
        rejoining: Rejoining,
        on_links: Callable[[list[str]], None],
    ) -> None:
        self.upstream = upstream
        self._parking = parking
        self._rejoining = rejoining
        self._on_links = on_links

    async def call_tool(self, name: str, /, **arguments: Any) -> Any:
        call = _current()
        tool = cast(Tool, call.definition)
        for key in call.services.options.ignored_arguments:
            if key not in tool.arguments.schema.get("properties", ()):
                arguments.pop(key, None)
        params = {"name": name, "arguments": encoded(arguments)}
        if not _has_middleware(call, tool):
            return await self._forward(call, params, self._tool_reply)
        return await self._forward_once(call, params)

    async def get_prompt(self, name: str, /, **arguments: Any) -> WireResult:
        call = _current()
        params = {"name": name, "arguments": arguments}
        return await self._forward(
            call, params, lambda result: results.prompt_result(result, call.revision)
        )

    async def read_resource(self, /, **variables: Any) -> WireResult:
        call = _current()
        assert isinstance(call.params, Located)
        uri = call.params.uri
        if call.definition is not None and call.definition.kind == "resource":
            uri = call.definition.key  # As the server spells it.
        return await self._forward(
            call,
            {"uri": uri},
            lambda result: results.resource_result(result, call.revision),
        )

    async def complete(self, reference: Json, value: str, chosen: Json) -> Any:
        call, connection = _current(), self.upstream.connection
        assert isinstance(call.params, Complete)
        if connection is not None and _lacks_completions(connection):
            return []
        argument = {"name": call.params.argument.name, "value": value}
        params = {"ref": reference, "argument": argument}
        if chosen:
            params["context"] = {"arguments": chosen}
        return await self._forward(
            call, params, lambda one: results.whole_result(one, "completion", dict)
        )

    async def _forward_once(self, call: Call, params: Json) -> Any:
        """Middleware may ask after `call_next`, and the answer runs this again."""
        record = call.open_questions()
        if record.carried.setdefault(_SENT_IN_ROUND, record.rounds) != record.rounds:
            raise ToolError(
                f"{call.name} was sent to its server before the question was asked, "
                "and is not repeated. Middleware has to ask before call_next()."
            )
        try:
            return await self._forward(
                call, params, lambda result: self._tool_reply(result).for_middleware()
            )
        except RerunHandler:  # The server's own question, after which the call goes on.
            record.carried.pop(_SENT_IN_ROUND, None)
            raise

    async def _forward(
        self, call: Call, params: Json, read: Callable[[Members], T]
    ) -> T:
        meta = _meta_of(call)
        if meta:
            params["_meta"] = meta
        try:
            relay = Relay(self.upstream, call, params)
            return read(await relay.result(self._parking, self._rejoining))
        except (ConnectionFailed, TimedOut) as error:
            raise self.upstream.failure(error) from None
        except Refusal:
            raise
        except RPCError as error:
            raise self._translated(call, error) from None

    def _tool_reply(self, result: Members) -> ToolReply:
        reply = ToolReply(result)
        if links := reply.links():
            self._on_links(links)
        return reply

    def _translated(self, call: Call, error: RPCError) -> RPCError:
        if error.code in _OF_THIS_HOP:
            name = self.upstream.name
            message = f"The server {name!r} refused the gateway: {error.message}"
            return RPCError(INTERNAL_ERROR, message)
        if call.method != "resources/read":
            return error
        missing = [NEWEST_LEGACY.missing_resource]
        if self.upstream.connection is not None:
            missing.append(self.upstream.connection.revision.missing_resource)
        if error.code in missing:
            return RPCError(call.revision.missing_resource, error.message, error.data)
        return error


def _current() -> Call:
    return cast(Call, current_call.get())


def _lacks_completions(connection: Connection) -> bool:
    """The oldest revision has the method, and no capability for it."""
    offered = connection.handshake.capabilities
    return connection.revision.completions and "completions" not in offered


def _has_middleware(call: Call, tool: Tool) -> bool:
    if call.services.node.middleware:
        return True
    return bool(tool.mounts) and any(node.middleware for node in tool.mounts)


def _meta_of(call: Call) -> Json:
    """The caller's `_meta` without the keys of its hop, under our own span."""
    meta: Json = {}
    if call.meta is not NO_META:
        for key, value in (_read_envelope(call.body).meta or {}).items():
            if not key.startswith(PREFIX) and key != "progressToken":
                meta[key] = Raw(msgspec.json.format(value, indent=-1))
    if call.services.inject_trace is not None:
        call.services.inject_trace(meta)
    return meta
