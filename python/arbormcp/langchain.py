"""A server's tools as LangChain tools, called in process through the same engine as any client's."""

import inspect
import threading
import weakref
from base64 import b64encode
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any

import anyio
import msgspec
from anyio.lowlevel import current_token

from arbormcp._client.base import BaseClient, Json
from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Peer
from arbormcp._core.engine.engine import Engine
from arbormcp._declare.results import block_to_wire, encode
from arbormcp._native import parse
from arbormcp._server.server import Server
from arbormcp._wire.content import Audio, Image, Text
from arbormcp._wire.errors import (
    DefinitionError,
    Error,
    ResultError,
    RPCError,
    missing_extra,
)
from arbormcp._wire.listings import ToolInfo
from arbormcp._wire.revisions import NEWEST

try:
    from langchain_core.tools import StructuredTool, ToolException
except ImportError as error:
    raise ImportError(missing_extra("arbormcp.langchain", "langchain")) from error

__all__ = ["to_tools"]


async def to_tools(
    source: Server | type, *, resolver: Callable[[Any], Any] | None = None
) -> list[StructuredTool]:
    """The tools of a running server, or of a `@service` class, which `resolver` turns into an instance.

    A failure reaches the model as a tool message with the status "error". Structured content is the
    message's artifact. The caller is trusted as on stdio, and cannot be asked questions.
    """
    if inspect.isclass(source):
        client = await _client_of_class(source, resolver)
    elif not isinstance(source, Server) or resolver is not None:
        raise DefinitionError(
            "to_tools takes a running Server, or a @service class and its resolver=."
        )
    else:
        client = _Client(lambda: source._launcher.engine, tied_to_loop=True)
    return [_tool(client, info) for info in await client.list_tools()]


def _tool(client: "_Client", info: ToolInfo) -> StructuredTool:
    # Functions and not partials, since ToolNode reads their type hints.
    async def run(**arguments: Any) -> Any:
        return await client.run_tool(info.name, arguments)

    def run_blocking(**arguments: Any) -> Any:
        return client.run_tool_blocking(info.name, arguments)

    return _Tool(
        name=info.name,
        description=info.description or info.title or info.name,
        args_schema={"properties": {}, **info.input_schema},
        coroutine=run,
        func=run_blocking,
        response_format="content_and_artifact",
        handle_tool_error=True,
        metadata=msgspec.to_builtins(info.annotations),
    )


class _Tool(StructuredTool):
    """Passes on every argument. Its base takes `config`, `run_manager` and `self` for its own."""

    def _run(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        assert self.func is not None
        return self.func(**arguments)

    async def _arun(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        assert self.coroutine is not None
        return await self.coroutine(**arguments)


class _Client(BaseClient):
    def __init__(
        self, engine: Callable[[], Engine | None], *, tied_to_loop: bool
    ) -> None:
        super().__init__(NEWEST.version, {})
        self._engine = engine
        self._peer = Peer()
        # A running server's calls belong on its loop, whichever thread or loop the agent has.
        self._token = current_token() if tied_to_loop else None
        self._thread = threading.current_thread()

    async def run_tool(self, name: str, arguments: Json) -> tuple[Any, Any]:
        if self._token is not None and threading.current_thread() is not self._thread:
            return await anyio.to_thread.run_sync(
                self.run_tool_blocking, name, arguments
            )
        try:
            result = await self.call_tool(name, arguments)
        except (RPCError, ResultError) as error:
            raise ToolException(str(error)) from None
        if result.is_error:
            raise ToolException(result.text)
        if all(isinstance(block, Text) for block in result.content):
            return result.text, result.structured_content
        return [
            _langchain_block(block) for block in result.content
        ], result.structured_content

    def run_tool_blocking(self, name: str, arguments: Json) -> tuple[Any, Any]:
        if self._token is None:
            return anyio.run(self.run_tool, name, arguments)
        self._running_engine()
        if threading.current_thread() is self._thread:
            raise Error(
                "invoke would block the server's event loop. Use ainvoke, or another thread."
            )
        return anyio.from_thread.run(self.run_tool, name, arguments, token=self._token)

    async def _exchange(self, message: Json) -> Json | None:
        engine = self._running_engine()
        reply = await engine.respond(
            Call(
                engine.services,
                self._peer,
                parse(encode(message), engine.limits.max_body_bytes),
            )
        )
        return None if reply is None else msgspec.json.decode(reply)

    def _running_engine(self) -> Engine:
        if (engine := self._engine()) is None:
            raise Error(
                "The server is not running. Make and use its tools in `async with server.running():`."
            )
        return engine


async def _client_of_class(
    service: type, resolver: Callable[[Any], Any] | None
) -> _Client:
    server = Server.from_class(service, resolver=resolver)
    _refuse_if_it_needs_closing(service)
    engine = server._launcher.build_engine()
    if engine.broadcasts.store.shared:
        raise DefinitionError(
            "MCP_STORE_URL needs a connection. Pass to_tools a running server instead."
        )
    client = _Client(lambda: engine, tied_to_loop=False)
    # Nothing closes these tools, so their threads end with them. The collector may run in one of those.
    weakref.finalize(
        client, lambda: threading.Thread(target=engine.threads.close).start()
    ).atexit = False
    instance = await engine.threads.call(
        partial(resolver, service) if resolver else service
    )
    if instance is None:
        raise DefinitionError(
            f"The resolver of {service.__qualname__} returned None. Return an instance."
        )
    _refuse_if_it_needs_closing(type(instance))
    for tool in engine.registry.tools.values():
        if tool.binding is not None:
            tool.binding.instance = instance
    return client


def _refuse_if_it_needs_closing(cls: type) -> None:
    if issubclass(cls, AbstractContextManager | AbstractAsyncContextManager):
        raise DefinitionError(
            f"{cls.__qualname__} is a context manager, and nothing here would close it. Make a server with "
            "Server.from_class, and call to_tools(server) inside `async with server.running():`."
        )


def _langchain_block(block: Any) -> Json:
    if isinstance(block, Image | Audio):
        kind = "image" if isinstance(block, Image) else "audio"
        return {
            "type": kind,
            "base64": b64encode(block.data).decode(),
            "mime_type": block.mime_type,
        }
    if getattr(block, "blob", None) is not None:
        mime_type = block.mime_type or "application/octet-stream"
        return {
            "type": "file",
            "base64": b64encode(block.blob).decode(),
            "mime_type": mime_type,
        }
    text = getattr(block, "text", None)
    return {
        "type": "text",
        "text": encode(block_to_wire(block, NEWEST)).decode() if text is None else text,
    }
