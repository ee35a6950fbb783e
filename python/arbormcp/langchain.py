"""A server's tools as LangChain tools, called through the same client as any other."""

import inspect
import threading
import weakref
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
)
from functools import partial
from typing import Any

import anyio
import msgspec
from anyio.lowlevel import current_token

from arbormcp._client.calls import BaseClient
from arbormcp._client.connection import Connection, connect_through
from arbormcp._client.errors import ConnectionFailed, TimedOut
from arbormcp._client.task_polling import TaskCancelled
from arbormcp._core.engine.engine import Engine
from arbormcp._declare.blocks import block_to_wire
from arbormcp._in_process import InProcessTransport
from arbormcp._schema.encoding import encode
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
from arbormcp._wire.messages import Json
from arbormcp._wire.revisions import NEWEST
from arbormcp.client import Client

try:
    from langchain_core.tools import StructuredTool, ToolException
except ImportError as error:
    raise ImportError(missing_extra("arbormcp.langchain", "langchain")) from error

__all__ = ["to_tools"]

# What the model reads, and the message's artifact.
Output = tuple[Any, Any]
Open = Callable[[], AbstractAsyncContextManager[BaseClient]]

_FAILURES = (RPCError, ResultError, ConnectionFailed, TimedOut, TaskCancelled)


async def to_tools(
    source: Server | Client | type, *, resolver: Callable[[Any], Any] | None = None
) -> list[StructuredTool]:
    """The tools of a running server, an open `Client`, or a `@service` class.

    `resolver` turns the class into an instance. A failure reaches the model as a tool
    message with the status "error". Structured content is the message's artifact. In
    process, the caller is trusted as on stdio, and cannot be asked questions.
    """
    if inspect.isclass(source):
        runner = await _runner_of_class(source, resolver)
    elif resolver is None and isinstance(source, Server):
        runner = _Runner(partial(_client_of_server, source), tied_to_loop=True)
    elif resolver is None and isinstance(source, Client):
        runner = _Runner(partial(_open_client, source), tied_to_loop=True)
    else:
        raise DefinitionError(
            "to_tools takes a running Server, an open Client, "
            "or a @service class and its resolver=."
        )
    async with runner.open() as client:
        return [_tool(runner, info) for info in await client.list_tools()]


def _tool(runner: "_Runner", info: ToolInfo) -> StructuredTool:
    # Functions and not partials, since ToolNode reads their type hints.
    async def run(**arguments: Any) -> Any:
        return await runner.run(info.name, arguments)

    def run_blocking(**arguments: Any) -> Any:
        return runner.run_blocking(info.name, arguments)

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
    """Passes on every argument. Its base keeps `config`, `run_manager` and `self`."""

    def _run(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        assert self.func is not None
        return self.func(**arguments)

    async def _arun(self, /, **arguments: Any) -> Any:  # type: ignore[override]
        assert self.coroutine is not None
        return await self.coroutine(**arguments)


class _Runner:
    """Makes calls on the server's event loop, whichever thread or loop the agent has.

    `open` raises `Error` if there is nothing to call any more.
    """

    def __init__(self, open: Open, *, tied_to_loop: bool) -> None:
        self.open = open
        self._token = None
        if tied_to_loop:
            self._token = current_token()
        self._thread = threading.current_thread()

    async def run(self, name: str, arguments: Json) -> Output:
        if self._token is not None and threading.current_thread() is not self._thread:
            return await anyio.to_thread.run_sync(self.run_blocking, name, arguments)
        try:
            async with self.open() as client:
                result = await client.call_tool(name, arguments)
        except _FAILURES as error:
            raise ToolException(_failure_text(error)) from None
        text, data = result.text, result.structured_content
        content = result.content
        if data is not None and not text.strip():  # The model never sees the artifact.
            text = encode(data).decode()
            content = [Text(text), *(one for one in content if type(one) is not Text)]
        if result.is_error:
            raise ToolException(text)
        if all(isinstance(block, Text) for block in content):
            return text, data
        return [_langchain_block(block) for block in content], data

    def run_blocking(self, name: str, arguments: Json) -> Output:
        if self._token is None:
            return anyio.run(self.run, name, arguments)
        self.open()  # If the server has stopped, its loop may be gone too.
        if threading.current_thread() is self._thread:
            raise Error(
                "invoke would block the server's event loop. "
                "Use ainvoke, or another thread."
            )
        return anyio.from_thread.run(self.run, name, arguments, token=self._token)


class _OneCallClient(BaseClient):
    """A client for one call, since nothing ever closes LangChain's tools."""

    def __init__(self, connection: Connection) -> None:
        self._capabilities = {}
        self._connection = connection

    def _connected(self) -> Connection:
        return self._connection


@asynccontextmanager
async def _client_of(name: str, engine: Engine) -> AsyncIterator[BaseClient]:
    transport = InProcessTransport(name, lambda inbox: nullcontext(engine))
    async with connect_through(transport, known=transport.handshake) as connection:
        yield _OneCallClient(connection)


def _client_of_server(server: Server) -> AbstractAsyncContextManager[BaseClient]:
    engine = server._launcher.engine
    if engine is None:
        raise Error(
            "The server is not running. "
            "Make and use its tools in `async with server.running():`."
        )
    return _client_of(server.name, engine)


def _open_client(client: Client) -> AbstractAsyncContextManager[BaseClient]:
    client._connected()
    return nullcontext(client)


async def _runner_of_class(
    service: type, resolver: Callable[[Any], Any] | None
) -> _Runner:
    server = Server.from_class(service, resolver=resolver)
    _refuse_if_it_needs_closing(service)
    engine = server._launcher.build_engine()
    if engine.broadcasts.store.shared:
        raise DefinitionError(
            "MCP_STORE_URL needs a connection. Pass to_tools a running server instead."
        )
    runner = _Runner(partial(_client_of, server.name, engine), tied_to_loop=False)
    # Nothing closes these tools, so their threads end with them.
    finalizer = weakref.finalize(runner, _close_threads, engine)
    finalizer.atexit = False
    build: Callable[[], Any] = service
    if resolver is not None:
        build = partial(resolver, service)
    instance = await engine.threads.call(build)
    if instance is None:
        raise DefinitionError(
            f"The resolver of {service.__qualname__} returned None. Return an instance."
        )
    _refuse_if_it_needs_closing(type(instance))
    for tool in engine.registry.tools.values():
        if tool.binding is not None:
            tool.binding.instance = instance
    return runner


def _close_threads(engine: Engine) -> None:
    """From a new thread, since the collector may be running in one of those."""
    threading.Thread(target=engine.threads.close).start()


def _refuse_if_it_needs_closing(cls: type) -> None:
    if issubclass(cls, AbstractContextManager | AbstractAsyncContextManager):
        raise DefinitionError(
            f"{cls.__qualname__} is a context manager, and nothing here would close "
            "it. Make a server with Server.from_class, and call to_tools(server) "
            "inside `async with server.running():`."
        )


def _failure_text(error: Error) -> str:
    """A model tries again after a failure, so it must know if the call may have run."""
    if isinstance(error, TimedOut) or getattr(error, "may_have_run", False):
        return f"{error} The call may have run."
    return str(error)


def _langchain_block(block: Any) -> Json:
    if isinstance(block, Image):
        return _binary("image", block.data, block.mime_type)
    if isinstance(block, Audio):
        return _binary("audio", block.data, block.mime_type)
    if getattr(block, "blob", None) is not None:
        return _binary(
            "file", block.blob, block.mime_type or "application/octet-stream"
        )
    text = getattr(block, "text", None)
    if text is None:
        text = encode(block_to_wire(block, NEWEST)).decode()
    return {"type": "text", "text": text}


def _binary(kind: str, data: bytes, mime_type: str) -> Json:
    return {"type": kind, "base64": b64encode(data).decode(), "mime_type": mime_type}
