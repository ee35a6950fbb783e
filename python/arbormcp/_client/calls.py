"""The typed methods that every client has, on top of a `Connection`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from inspect import isawaitable
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from arbormcp._schema.encoding import encode
from arbormcp._wire.errors import Error
from arbormcp._wire.listings import (
    LIST_CAPABILITIES,
    LISTINGS,
    PromptInfo,
    ResourceInfo,
    ToolInfo,
)
from arbormcp._wire.messages import Json
from arbormcp._wire.params import TASKS_EXTENSION

from .call_rounds import Answer, CallRounds
from .changes import Changes, listening
from .connection import Connection
from .messages import Handlers, complete, convert, decode
from .results import (
    CallResult,
    Contents,
    LogMessage,
    Progress,
    PromptResult,
    call_result,
    prompt_result,
)

T = TypeVar("T")

OnProgress = Callable[[Progress], object]
OnLog = Callable[[LogMessage], object]

_TASKS: Json = {"extensions": {TASKS_EXTENSION: {}}}


class _Completion(Struct):
    values: list[str]


class BaseClient(ABC):
    """Base class of the clients. A subclass opens the connection.

    Every method raises `RPCError` for the server's refusal, `ConnectionFailed` if no
    answer came, and `TimeoutError`. Cancelling one tells the server to stop.
    """

    _timeout = math.inf
    _capabilities: Json
    _answer: Answer | None = None
    _on_progress: OnProgress | None = None
    _on_log: OnLog | None = None
    _log_level = "debug"
    _offers_tasks = False
    _plain_handlers: Handlers | None = None  # Kept, since most calls have only these.

    @abstractmethod
    def _connected(self) -> Connection:
        """Raises `Error` if the client is not open."""

    async def request(
        self,
        method: str,
        params: Json | None = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
        on_log: OnLog | None = None,
    ) -> Json:
        """The raw result of any method, after answering its questions."""
        plain = msgspec.json.decode(encode(params or {}))
        handlers = self._handlers(on_progress, on_log)
        rounds = self._rounds(timeout, tasks=method.startswith("tasks/"))
        return await rounds.request(method, plain, handlers)

    async def call_tool(
        self,
        name: str,
        arguments: Json | None = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress | None = None,
        on_log: OnLog | None = None,
    ) -> CallResult:
        """A tool's own failure is a result with `is_error`.

        The callbacks may be plain or async, and have run by the time that this
        returns. If the server makes a task of the call, or hands it over, this waits
        for the task.
        """
        # A task reports no progress and no logs.
        as_task = self._offers_tasks and on_progress is None and on_log is None
        rounds = self._rounds(timeout, tasks=as_task)
        handlers = self._handlers(on_progress, on_log)
        params = _call_params(name, arguments)
        result = await rounds.call_tool(params, handlers)
        if result.get("resultType") == "task":
            id = convert(result.get("taskId"), str)
            result = decode(await rounds.task(id).result_or_cancel(), dict)
        return call_result(result)

    async def start_task(self, name: str, arguments: Json | None = None) -> "Task":
        """Call a tool without waiting for it, if the server will make a task of it.

        If it will not, this waits, and the task is complete already and has no id.
        """
        rounds = self._rounds(None, tasks=True)
        params = _call_params(name, arguments)
        result = await rounds.call_tool(params, self._handlers())
        if result.get("resultType") == "task":
            return Task(self, convert(result.get("taskId"), str))
        return Task(self, None, call_result(result))

    def task(self, id: str) -> "Task":
        """A task that was started earlier, perhaps by another connection."""
        return Task(self, id)

    async def read_resource(
        self, uri: str, *, timeout: float | None = None
    ) -> list[Contents]:
        """The parts of a resource. One that is missing raises `RPCError`."""
        result = await self.request("resources/read", {"uri": uri}, timeout=timeout)
        return convert(complete(result).get("contents"), list[Contents])

    async def get_prompt(
        self, name: str, arguments: Json | None = None, *, timeout: float | None = None
    ) -> PromptResult:
        """A prompt's messages."""
        params = {"name": name, "arguments": arguments or {}}
        return prompt_result(await self.request("prompts/get", params, timeout=timeout))

    async def complete(
        self, target: str, argument: str, value: str = "", chosen: Json | None = None
    ) -> list[str]:
        """Suggestions for an argument of a prompt, or of a resource's URI template."""
        ref = {"type": "ref/prompt", "name": target}
        if "{" in target or "://" in target:
            ref = {"type": "ref/resource", "uri": target}
        params = {
            "ref": ref,
            "argument": {"name": argument, "value": value},
            "context": {"arguments": chosen or {}},
        }
        result = await self.request("completion/complete", params)
        return convert(complete(result).get("completion"), _Completion).values

    async def list_tools(self) -> list[ToolInfo]:
        """The tools of every page."""
        return await self._list("tool", ToolInfo)

    async def list_resources(self) -> list[ResourceInfo]:
        """The resources of every page."""
        return await self._list("resource", ResourceInfo)

    async def list_resource_templates(self) -> list[ResourceInfo]:
        """The templates of every page."""
        return await self._list("template", ResourceInfo)

    async def list_prompts(self) -> list[PromptInfo]:
        """The prompts of every page."""
        return await self._list("prompt", PromptInfo)

    def listen(
        self, uris: Iterable[str] = (), *, lists: bool = True
    ) -> AbstractAsyncContextManager[Changes]:
        """Hear of changes to the resources at `uris`, and to the server's lists.

        Write `async with client.listen() as changes:`, then iterate over `changes`.
        """
        if isinstance(uris, str):
            uris = [uris]
        interests: Json = {}
        if lists:
            interests = {f"{name}ListChanged": True for name in LIST_CAPABILITIES}
        uris = list(dict.fromkeys(uris))
        if uris:
            interests["resourceSubscriptions"] = uris
        return listening(self._connected(), interests, self._timeout)

    async def _list(self, kind: str, shape: type[T]) -> list[T]:
        listing = LISTINGS[kind]
        entries = await self._connected().list_all(
            listing.method, listing.member, timeout=self._timeout
        )
        return convert(entries, list[shape])  # type: ignore[valid-type]

    def _rounds(self, timeout: float | None, tasks: bool = False) -> CallRounds:
        connection = self._connected()
        capabilities = None
        if tasks and connection.has_tasks:
            capabilities = self._capabilities | _TASKS
        if timeout is None:
            timeout = self._timeout
        else:
            check_timeout(timeout)
        return CallRounds(connection, self._answer, timeout, capabilities)

    def _handlers(
        self, on_progress: OnProgress | None = None, on_log: OnLog | None = None
    ) -> Handlers:
        """A call's own callbacks are heard as well as the client's."""
        is_plain = on_progress is None and on_log is None
        if is_plain and self._plain_handlers is not None:
            return self._plain_handlers
        handlers = Handlers(
            on_progress=_handler_for(_progress, self._on_progress, on_progress),
            on_log=_handler_for(_log_message, self._on_log, on_log),
            on_question=self._answer,
            log_level=self._log_level,
        )
        if is_plain:
            self._plain_handlers = handlers
        return handlers


class Task:
    """A call that runs on at the server. Keep its `id` to come back with `Client.task`.

    The methods raise what the client's do. `RPCError` includes a task that has expired.
    """

    def __init__(
        self, client: BaseClient, id: str | None, result: CallResult | None = None
    ) -> None:
        self.id = id
        self._client = client
        self._result = result

    async def status(self) -> str:
        """One of "working", "input_required", "completed", "failed", "cancelled"."""
        if self.id is None:
            return "completed"
        state = await self._rounds().request("tasks/get", {"taskId": self.id})
        return convert(state.get("status"), str)

    async def result(self, *, timeout: float | None = None) -> CallResult:
        """Waits, and answers the task's questions. Raises `Error` if it was cancelled.

        A time-out or a cancellation here leaves the task running.
        """
        if self._result is not None:
            return self._result
        assert self.id is not None
        result = await self._rounds(timeout).task(self.id).result()
        return call_result(decode(result, dict))

    async def cancel(self) -> None:
        """Ask the server to stop it. A task that has ended stays as it is."""
        if self.id is not None:
            await self._rounds().request("tasks/cancel", {"taskId": self.id})

    def _rounds(self, timeout: float | None = None) -> CallRounds:
        if not self._client._connected().has_tasks:
            raise Error("The server has no tasks in this revision.")
        return self._client._rounds(timeout, tasks=True)


def check_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise ValueError("timeout= must be above 0 seconds. For none, use math.inf.")


def _call_params(name: str, arguments: Json | None) -> Json:
    return {"name": name, "arguments": Raw(encode(arguments or {}))}


def _progress(params: Json) -> Progress:
    done = params.get("progress", 0)
    return Progress(done, params.get("total"), params.get("message"))


def _log_message(params: Json) -> LogMessage:
    return LogMessage(params.get("level", "info"), params.get("data"))


def _handler_for(
    read: Callable[[Json], T], *given: Callable[[T], object] | None
) -> Callable[[Json], Awaitable[None]] | None:
    callbacks = [callback for callback in given if callback is not None]
    if not callbacks:
        return None
    return partial(_run_callbacks, read, callbacks)


async def _run_callbacks(
    read: Callable[[Json], T], callbacks: list[Callable[[T], object]], params: Json
) -> None:
    value = read(params)
    for callback in callbacks:
        outcome = callback(value)
        if isawaitable(outcome):
            await outcome
