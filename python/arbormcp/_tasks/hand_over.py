"""`wait_for_task` and `cancel_task`: tasks, for a client without the extension.

Middleware may refuse them as it may a call that joins a task, and a wait counts towards
`MCP_CALLS_PER_MINUTE`. They are not admitted as other calls are, since a full or
draining server must still give results and take cancellations.

In a listing, `_meta["arbormcp/task"]` marks these two and each long tool. A gateway
makes a task of the second kind, and lists its own two in the place of the first.
"""

from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any

import anyio
from msgspec.json import encode
from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import count_call
from arbormcp._core.methods.extension import Extension, Page, Serve, Source
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.builders import build_tool
from arbormcp._declare.definitions import Definition, Kind, Tool
from arbormcp._store.store import MissingStore
from arbormcp._support.settings import LONGEST_SECONDS
from arbormcp._wire.content import ToolResult
from arbormcp._wire.errors import UNAVAILABLE, Declined, Refusal, ToolError
from arbormcp._wire.listings import ToolAnnotations
from arbormcp._wire.messages import Result, tool_failure
from arbormcp._wire.params import TASK_META, Named

from .middleware import pass_middleware
from .tasks import Tasks

if TYPE_CHECKING:
    from .record import Record
    from .runner import Runner

WAIT = "wait_for_task"
CANCEL = "cancel_task"
# For a server that has a tool of its own by one of those names.
OTHER_PREFIX = "mcp_"
# How long `cancel_task` waits to say what became of the task.
CANCEL_WAIT = 3.0
CANCEL_POLL = 0.05

_NAMES = {WAIT, CANCEL, OTHER_PREFIX + WAIT, OTHER_PREFIX + CANCEL}
_DESCRIPTIONS = {
    WAIT: (
        "Wait for a call that is still running, and get its result. If it says that "
        "the call is still running, call it again."
    ),
    CANCEL: "Stop a call that is still running.",
}
_HINTS = {
    WAIT: ToolAnnotations(read_only_hint=True, open_world_hint=False),
    CANCEL: ToolAnnotations(
        destructive_hint=False, idempotent_hint=True, open_world_hint=False
    ),
}


def _signature(id: str) -> ToolResult:
    """What both take.

    Args:
        id: The id that the call gave.
    """
    raise NotImplementedError


class HandOver(Extension, Source):
    """Its two tools are in no registry, so no selection can switch them off."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run
        self._generation = -1
        self._long: list[Tool] = []
        self._built: dict[str, Tool] = {}
        self._waiting = 0
        assert isinstance(run.services.detacher, Tasks)
        self._tasks = run.services.detacher
        waits_to_the_end = (
            run.limits.task_wait >= LONGEST_SECONDS
            or run.services.options.is_serverless
        )
        self._is_on = not (waits_to_the_end or isinstance(run.store, MissingStore))
        if self._is_on:
            self.wrappers = {"tools/call": self._call}
            self.sources = [self]
            self._tasks.wait_tool = lambda: self._tool(WAIT).name

    def has_pages(self, kind: Kind) -> bool:
        return kind == "tool" and bool(self._long_tools())

    async def page(self, call: Call, kind: Kind, cursor: str | None) -> Page:
        tools = self._both() if self._is_offered(call) else []
        return Page([encode(tool.info(call.revision)) for tool in tools], None)

    def listed_beside(self, call: Call, own: Sequence[Definition]) -> Sequence[Tool]:
        has_long = any(isinstance(one, Tool) and one.is_long for one in own)
        is_needed = self._is_on and has_long and not self._is_offered(call)
        return self._both() if is_needed else ()

    def _is_offered(self, call: Call) -> bool:
        """Whether this caller can use a long tool of the registry's."""
        return any(self._run.catalog.offers(call, one) for one in self._long_tools())

    def _long_tools(self) -> list[Tool]:
        catalog = self._run.catalog
        if self._generation != catalog.generation:
            self._generation = catalog.generation
            tools = tuple(catalog.registry.tools.values())
            self._long = [one for one in tools if one.is_long and catalog.selects(one)]
        return self._long

    def _both(self) -> list[Tool]:
        return [self._tool(WAIT), self._tool(CANCEL)]

    def _tool(self, usual_name: str) -> Tool:
        name = usual_name
        if name in self._run.registry.tools:
            name = OTHER_PREFIX + name
        if name not in self._built:
            options: dict[str, Any] = {
                "name": name,
                "description": _DESCRIPTIONS[usual_name],
                "annotations": _HINTS[usual_name],
                "meta": {TASK_META: "helper"},
            }
            self._built[name] = build_tool(_signature, options, None)
        return self._built[name]

    def _call(self, proceed: Serve, call: Call, params: Named) -> Awaitable[Result]:
        """Not a coroutine itself, since every call of a tool comes through here."""
        if params.name in _NAMES:
            return self._call_if_ours(proceed, call, params)
        return proceed(call, params)

    async def _call_if_ours(self, proceed: Serve, call: Call, params: Named) -> Result:
        """Listed or not: another worker may have a remote tool that this one lacks."""
        find = self._run.catalog.find
        if self._is_offered(call) or await find(call, "tool", params.name) is None:
            for tool in self._both():
                if tool.name == params.name:
                    return await self._serve(call, tool, params)
        return await proceed(call, params)

    async def _serve(self, call: Call, tool: Tool, params: Named) -> Result:
        call.name, call.definition, call.params = tool.name, tool, params
        options, limit = call.services.options, self._run.limits.max_in_flight
        if self._waiting >= limit:
            message = f"{limit:,} requests wait for tasks (MCP_MAX_IN_FLIGHT)."
            raise Refusal(UNAVAILABLE, f"{message} Retry shortly.", {"retryAfter": 1})
        self._waiting += 1
        try:
            given = tool.arguments.recover(
                params.arguments,
                repair=options.repair,
                ignore=options.ignored_arguments,
            )
            is_wait, rate = tool.name.endswith(WAIT), self._run.limits.calls_per_minute
            if is_wait and rate is not None:
                await count_call(call, rate)
            runner, record = await self._tasks.find(
                call, given["id"].strip(), ToolError
            )
            if own := self._run.registry.tools.get(record.tool):
                tool = replace(tool, mounts=own.mounts)  # Their hooks count too.
            await pass_middleware(call, tool)
            if is_wait:
                return await self._wait(call, params, runner, record)
            return await self._cancel(runner, record)
        except (ToolError, Declined) as error:
            return tool_failure(str(error))
        finally:
            self._waiting -= 1

    async def _wait(
        self, call: Call, params: Named, runner: "Runner", record: "Record"
    ) -> Result:
        from .waiting import Wait

        if params.resumes:
            await call.services.stateless_asker.resume(call, params)
        wait = Wait(runner, call, call.name)
        return await wait.result(await wait.resumed() or record)

    async def _cancel(self, runner: "Runner", record: "Record") -> Result:
        if record.unfinished:
            await runner.cancel(record.id)
        with anyio.move_on_after(CANCEL_WAIT):
            while True:
                record = await runner.look(await runner.peek(record.id) or record)
                if not record.unfinished:
                    break
                await anyio.sleep(CANCEL_POLL)
        wait = self._tool(WAIT).name
        if record.status == "cancelled":
            text = "The task is cancelled. It may have done part of its work."
        elif record.unfinished:
            text = f"The task has been told to stop. {wait} says whether it did."
        else:
            text = f"The task has already ended. {wait} gives its result."
        return {"content": [{"type": "text", "text": text}]}
