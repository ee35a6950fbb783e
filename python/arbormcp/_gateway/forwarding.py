"""The handlers of remote definitions, which run behind the same gate as any other.

Each puts its call into a request, has a `Relay` carry that to the server, and fits the
result or the error to the caller.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct, field

from arbormcp._client.errors import ConnectionFailed, TimedOut
from arbormcp._client.messages import convert
from arbormcp._core.call.asking import opens_pages
from arbormcp._core.call.call import Call
from arbormcp._declare.definitions import Tool
from arbormcp._declare.node import mounted_nodes
from arbormcp._wire.ambient import current_call
from arbormcp._wire.errors import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    UNSUPPORTED_VERSION,
    ArgumentError,
    Refusal,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import Json, WireResult
from arbormcp._wire.params import (
    KEEPS_ID_META,
    NO_META,
    PREFIX,
    Complete,
    Located,
)

from . import payloads, questions
from .payloads import Members, ToolReply
from .relay import Facilities, Relay, once_connected
from .upstream import Credentials, Upstream

T = TypeVar("T")

# Of 2025-11-25: the user has to open a page, and the request may then be sent again.
_URL_ELICITATION_REQUIRED = -32042
# These are about our own request. A caller would take them to be about its own.
_OF_THIS_HOP = (401, HEADER_MISMATCH, UNSUPPORTED_VERSION)
_META_OF_THIS_HOP = ("progressToken", KEEPS_ID_META)
# How arbormcp and the official SDKs begin to say so. A result has no code for it.
_BAD_ARGUMENTS = re.compile(
    rb'"text": ?"(Invalid arguments|Input validation error|MCP error -32602)'
)


class _Envelope(Struct, gc=False):
    meta: dict[str, Raw] | None = field(default=None, name="_meta")


class _PagesToVisit(Struct):
    elicitations: list[Json]


_read_envelope = msgspec.json.Decoder(_Envelope).decode


class Forwarder:
    """Sends the current call to one server, with `credentials` if it takes them."""

    def __init__(
        self,
        upstream: Upstream,
        facilities: Facilities,
        credentials: Credentials | None = None,
    ) -> None:
        self.upstream = upstream
        self.facilities = facilities
        self.credentials = credentials

    async def call_tool(self, name: str, /, **arguments: Any) -> Any:
        call = _current()
        tool = cast(Tool, call.definition)
        for key in call.services.options.ignored_arguments:
            is_fixed = key in getattr(tool.arguments, "fixed", ())
            if not (is_fixed or key in tool.arguments.schema.get("properties", ())):
                arguments.pop(key, None)
        params = {"name": name, "arguments": payloads.encode_arguments(arguments)}
        reply = await self._forward(call, params, self._tool_reply, arguments)
        return reply.for_middleware() if _has_middleware(call, tool) else reply

    async def get_prompt(self, name: str, /, **arguments: Any) -> WireResult:
        params = {"name": name, "arguments": arguments}
        return await self._forward(_current(), params, self._prompt_result)

    async def read_resource(self, /, **variables: Any) -> WireResult:
        call = _current()
        assert isinstance(call.params, Located)
        uri = call.params.uri
        if call.definition is not None and call.definition.kind == "resource":
            uri = call.definition.key  # As the server spells it.
        return await self._forward(
            call,
            {"uri": uri},
            lambda call, result: payloads.resource_result(result, call.revision),
        )

    async def complete(self, reference: Json, value: str, chosen: Json) -> Any:
        call = _current()
        assert isinstance(call.params, Complete)
        argument = {"name": call.params.argument.name, "value": value}
        params = {"ref": reference, "argument": argument}
        if chosen:
            params["context"] = {"arguments": chosen}
        return await self._forward(
            call, params, lambda _, one: payloads.whole_result(one, "completion", dict)
        )

    async def connect_account(self, /, **arguments: Any) -> str:
        """Stands for any tool of a server whose credentials this caller has not got.

        It never forwards: the gate has not seen the real tool's annotations.
        """
        call, upstream = _current(), self.upstream
        bookmark, answers = questions.resumed(call)
        if "visits" in bookmark:
            questions.check_visits(bookmark, answers)
        credentials = await once_connected(call, bookmark, upstream.credentials_for)
        if credentials is not None and credentials.key.terms:
            await self._try_account(call, credentials)
        self.facilities.announce_lists(call.peer.owner)
        if call.name in upstream.names_of_connect_tool():
            return f"{upstream.name} is connected, and its tools can be listed."
        raise ToolError(
            f"{upstream.name} is connected. The call did not run: call again."
        )

    async def _try_account(self, call: Call, credentials: Credentials) -> None:
        """Raises `ToolError` unless the server lists its tools with it."""
        pooled = self.upstream.acquire(call, credentials)
        try:
            with suppress(ConnectionFailed):
                await pooled.ready()
        finally:
            pooled.release()
        if pooled.may_have_wrong_account:
            raise ToolError(
                f"The server {self.upstream.name!r} failed. {pooled.trouble}"
            )

    async def _forward(
        self,
        call: Call,
        params: Json,
        read: Callable[[Call, Members], T],
        arguments: Json | None = None,
    ) -> T:
        meta = _meta_of(call)
        if meta:
            params["_meta"] = meta
        relay = Relay(
            self.upstream, self.facilities, self.credentials, call, params, arguments
        )
        try:
            return read(call, await relay.result())
        except (ConnectionFailed, TimedOut) as error:
            raise self.upstream.failure(error) from None
        except Refusal:
            raise
        except RPCError as error:
            raise self._translated(call, error) from None

    def _tool_reply(self, call: Call, result: Members) -> ToolReply:
        reply = ToolReply(result)
        if reply.is_error and _BAD_ARGUMENTS.search(result["content"], 0, 200):
            call.failed_with = ArgumentError
        reply.rewrite_links(partial(self.facilities.rewrite_link, call, self.upstream))
        return reply

    def _prompt_result(self, call: Call, result: Members) -> WireResult:
        rewrite = partial(self.facilities.rewrite_link, call, self.upstream)
        return payloads.prompt_result(result, call.revision, rewrite)

    def _translated(self, call: Call, error: RPCError) -> BaseException:
        if error.code in _OF_THIS_HOP:
            name = self.upstream.name
            message = f"The server {name!r} refused the gateway: {error.message}"
            return RPCError(INTERNAL_ERROR, message)
        if error.code == _URL_ELICITATION_REQUIRED:
            return self._pages_to_visit(call, error)
        return error

    def _pages_to_visit(self, call: Call, error: RPCError) -> BaseException:
        """Only 2025-11-25 has this error. Other callers are asked, or read links."""
        if call.revision.url_elicitation and not call.revision.stateless:
            return error
        try:
            pages = convert(error.data, _PagesToVisit).elicitations
        except ConnectionFailed:
            pages = []
        if pages and opens_pages(call):
            return questions.ask_to_visit(call, pages)
        lines = [f"{page.get('message', 'Open')}: {page.get('url')}" for page in pages]
        return ToolError("\n".join([error.message, *lines]))


def _current() -> Call:
    return cast(Call, current_call.get())


def _has_middleware(call: Call, tool: Tool) -> bool:
    if call.services.node.middleware:
        return True
    return bool(tool.mounts) and any(node.middleware for node in mounted_nodes(tool))


def _meta_of(call: Call) -> Json:
    """The caller's `_meta` without the keys of its hop."""
    meta: Json = {}
    if call.meta is not NO_META:
        for key, value in (_read_envelope(call.body).meta or {}).items():
            if not key.startswith(PREFIX) and key not in _META_OF_THIS_HOP:
                meta[key] = Raw(msgspec.json.format(value, indent=-1))
    return meta
