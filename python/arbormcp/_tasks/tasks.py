"""The tasks extension. It serves the task methods, and says which calls are tasks."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from arbormcp._core.call.call import Call
from arbormcp._core.methods.extension import Extension, method_handler
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Definition, Tool
from arbormcp._wire import params as wire
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    DefinitionError,
    Refusal,
    RPCError,
    StartupError,
)
from arbormcp._wire.messages import Result

if TYPE_CHECKING:
    from .default_store import DefaultStore
    from .record import Record
    from .runner import Runner
    from .task import Task


class Tasks(Extension):
    """The run's `Detacher`. What runs a task is loaded with the first one."""

    wait_tool: Callable[[], str] | None = None
    """Set by `HandOver`, if calls are handed over. Names `wait_for_task`."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run
        self._is_serverless = run.services.options.is_serverless
        self._runner: Runner | None = None  # On the server's store.
        self._default: DefaultStore | None = None
        self.topics = {"task_answers": self._answered, "task_cancel": self._cancelled}
        self.detacher = self
        self.methods = {
            "tasks/get": method_handler(
                self._get, wire.Task, legacy=False, any_size=True
            ),
            "tasks/update": method_handler(self._update, wire.Task, legacy=False),
            "tasks/cancel": method_handler(self._cancel, wire.Task, legacy=False),
        }

    def check(self, definition: Definition) -> None:
        if not isinstance(definition, Tool):
            return
        needs_task = (
            definition.durable or definition.once or definition.task == "required"
        )
        if needs_task and self._is_serverless and self._run.catalog.selects(definition):
            raise DefinitionError(
                f"The tool {definition.name!r} runs only as a task (durable=, once= or "
                'task="required"), and AWS Lambda freezes the process between '
                "requests. Serve it from a process that keeps running, or leave it "
                "out with MCP_TOOLS."
            )
        if (
            definition.durable
            and self._run.transport == "http"
            and not self._run.store.shared
        ):
            raise DefinitionError(
                f"The tool {definition.name!r} is durable, so an HTTP server needs "
                "MCP_STORE_URL: redis://HOST, or sqlite:///FILE on a disk that lasts."
            )

    async def on_serving(self) -> None:
        tools = tuple(self._run.registry.tools.values())
        for tool in tools:
            if (tool.durable or tool.once) and self._run.catalog.selects(tool):
                try:
                    runner = await self._runner_for(tool)
                except Refusal as refusal:
                    raise StartupError(refusal.message) from None
                if tool.durable:
                    runner.take_durable_tasks()

    async def resync(self) -> None:
        if self._run.is_serving:
            await self._main_runner().resync()

    # As the `Detacher`.

    def can_start(self, call: Call) -> bool:
        return self.can_hold(call) and call.supports("tasks")

    def can_hold(self, call: Call) -> bool:
        is_request = call.method == "tools/call" and not call.detached
        return is_request and self._run.is_serving and not self._is_serverless

    def wants(self, call: Call, tool: Tool) -> bool:
        if tool.task == "required":
            call.require("tasks")
        if not self.can_hold(call):
            return False
        if not (tool.durable or tool.once or call.supports("tasks")):
            try:
                self._run.store.check()
            except Refusal:  # It could not be handed over, but it can be served.
                return False
        return True

    async def start(self, call: Call) -> Result:
        from .waiting import start_or_join

        tool = call.definition
        assert isinstance(tool, Tool)
        wait_tool = self.wait_tool() if self.wait_tool else None
        return await start_or_join(await self._runner_for(tool), call, tool, wait_tool)

    def adopt(self, call: Call) -> None:
        from .adoption import adopt

        assert isinstance(call.definition, Tool)
        adopt(self._main_runner(), call, call.definition)

    async def join(self, call: Call) -> None:
        from .waiting import join

        tool = call.definition
        assert isinstance(tool, Tool)
        if not (tool.task or tool.durable or tool.once):  # Those join in `start`.
            await join(self._main_runner(), call, tool)

    def can_keep(self, call: Call) -> bool:
        from .task import Task

        task = call.background
        return self._run.store.shared and isinstance(task, Task) and task.is_known_by_id

    async def keep(self, call: Call, carried: dict[str, Any]) -> None:
        await self._main_runner().keep(cast("Task", call.background), carried)

    def _main_runner(self) -> "Runner":
        if self._runner is None:
            from .runner import Runner

            self._runner = Runner(self._run, self._run.store, self._run.broadcast)
        return self._runner

    async def _runner_for(self, tool: Tool) -> "Runner":
        """What must be known after a crash cannot be kept in this process's memory."""
        run = self._run
        if not (tool.durable or tool.once):
            return self._main_runner()
        run.store.check_lasting()
        if run.store.shared or not run.transport:
            return self._main_runner()
        if self._default is None:
            from .default_store import DefaultStore

            self._default = DefaultStore(run)
        return await self._default.opened()

    # The task methods.

    async def find(
        self, call: Call, id: str, unknown: Callable[[str], Exception]
    ) -> tuple["Runner", "Record"]:
        """A task of this caller's, as it was last written. Else raises `unknown`."""
        runners = [self._main_runner()] if self._run.is_serving else []
        if self._default is not None:
            runners.insert(0, await self._default.opened())
        for runner in runners:
            record = await runner.peek(id)
            if record is not None and record.owner == call.peer.owner:
                if runner.set_up and not runner.set_up.may_reach(record):
                    break
                tool = self._run.registry.tools.get(record.tool)
                if tool and tool.visible and not self._run.catalog.shows(call, tool):
                    break
                # Those that it began under, and any that a deploy has added since.
                call.peer.authorize(record.scopes.union(tool.scopes if tool else ()))
                return runner, record
        for runner in runners:
            runner.ledger.check_recovered()
        raise unknown("Unknown task. It may have expired.")

    async def _find(self, call: Call, params: wire.Task) -> tuple["Runner", "Record"]:
        call.require("tasks")
        return await self.find(call, params.task_id, partial(RPCError, INVALID_PARAMS))

    async def _get(self, call: Call, params: wire.Task) -> Result:
        runner, record = await self._find(call, params)
        record = await runner.look(record)
        if runner.asks_to_go_on(record) and "elicitation" not in call.features():
            from .set_up import cannot_ask_to_go_on

            raise cannot_ask_to_go_on(call)
        if not (record.unfinished or record.once):  # Its outcome has been collected.
            runner.store.allow_eviction(f"task:{record.id}")
        return record.details()

    async def _update(self, call: Call, params: wire.Task) -> Result:
        runner, record = await self._find(call, params)
        await runner.answer(await runner.look(record), params.input_responses or {})
        return {}

    async def _cancel(self, call: Call, params: wire.Task) -> Result:
        runner, record = await self._find(call, params)
        if record.unfinished:
            await runner.cancel(record.id)
            await runner.look(record)  # With no holder, nobody would act on that.
        return {}

    def _answered(self, id: str, responses: dict[str, Any]) -> bool:
        return self._runner is not None and self._runner.on_answers(id, responses)

    def _cancelled(self, id: str, error: dict[str, Any] | None = None) -> bool:
        return self._runner is not None and self._runner.on_cancel(id, error)
