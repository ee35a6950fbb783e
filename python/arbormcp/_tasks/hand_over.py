"""`wait_for_task` and `cancel_task`: tasks, for a client without the extension.

They stand for `tasks/get` and `tasks/cancel`, and like those pass no middleware and no
limit on calls: the task's own call has passed both, and a full or draining server must
still give results and take cancellations.
"""

from typing import Any

import anyio
from msgspec.json import encode

from arbormcp._core.call.call import Call
from arbormcp._core.methods.extension import Extension, Page, Serve, Source
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.builders import build_tool
from arbormcp._declare.definitions import Kind, Tool
from arbormcp._store.store import MissingStore
from arbormcp._support.settings import LONGEST_SECONDS
from arbormcp._wire.content import ToolResult
from arbormcp._wire.errors import UNAVAILABLE, Refusal, ToolError
from arbormcp._wire.listings import ToolAnnotations
from arbormcp._wire.messages import Result, tool_failure
from arbormcp._wire.params import TASK_META, Named

from .tasks import Tasks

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
        self._tools: dict[str, Tool] = {}
        self._waiting = 0
        self.wrappers = {"tools/call": self._call}
        self.sources = [self]
        assert isinstance(run.services.detacher, Tasks)
        self._tasks = run.services.detacher
        self._tasks.wait_tool = self._wait_tool

    def has_pages(self, kind: Kind) -> bool:
        return kind == "tool" and bool(self._current())

    async def page(self, call: Call, kind: Kind, cursor: str | None) -> Page:
        tools = self._current().values()
        return Page([encode(tool.info(call.revision)) for tool in tools], None)

    def _wait_tool(self) -> str | None:
        return next(iter(self._current()), None)

    def _current(self) -> dict[str, Tool]:
        """The two by name, `wait_for_task` first, or none if nothing needs them."""
        run = self._run
        if self._generation != run.catalog.generation:
            self._generation, self._tools = run.catalog.generation, {}
            is_off = run.limits.task_wait >= LONGEST_SECONDS
            tools = tuple(run.registry.tools.values())
            if is_off or isinstance(run.store, MissingStore):
                return {}
            if any(one.is_long and run.catalog.selects(one) for one in tools):
                built = map(self._build, (WAIT, CANCEL))
                self._tools = {tool.name: tool for tool in built}
        return self._tools

    def _build(self, name: str) -> Tool:
        options: dict[str, Any] = {
            "name": OTHER_PREFIX * (name in self._run.registry.tools) + name,
            "description": _DESCRIPTIONS[name],
            "annotations": _HINTS[name],
            "meta": {TASK_META: "helper"},
        }
        return build_tool(_signature, options, None)

    def _call(self, proceed: Serve, call: Call, params: Named) -> Any:
        if params.name in _NAMES and params.name in self._current():
            return self._serve(call, self._current()[params.name], params)
        return proceed(call, params)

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
            if tool.name.endswith(WAIT):
                return await self._wait(call, params, given["id"].strip())
            return await self._cancel(call, given["id"].strip())
        except ToolError as error:
            return tool_failure(str(error))
        finally:
            self._waiting -= 1

    async def _wait(self, call: Call, params: Named, id: str) -> Result:
        from .waiting import Wait

        runner, record = await self._tasks.find(call, id, ToolError)
        if params.resumes:
            await call.services.stateless_asker.resume(call, params)
        wait = Wait(runner, call, call.name)
        return await wait.result(await wait.resumed() or record)

    async def _cancel(self, call: Call, id: str) -> Result:
        runner, record = await self._tasks.find(call, id, ToolError)
        await runner.cancel(record)
        with anyio.move_on_after(CANCEL_WAIT):
            while (record := await runner.look(record)).unfinished:
                await anyio.sleep(CANCEL_POLL)
                record = await runner.peek(id) or record
        if record.status == "cancelled":
            text = "The task is cancelled. It may have done part of its work."
        elif record.unfinished:
            text = (
                f"The task has been told to stop. {self._wait_tool()} says if it did."
            )
        else:
            text = f"The task has already ended. {self._wait_tool()} gives its result."
        return {"content": [{"type": "text", "text": text}]}
