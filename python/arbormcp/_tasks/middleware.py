"""Asks middleware before a call joins or cancels a task, since it may refuse this one.

The task's own run passes through the hooks in full. For a call that joins it they run
as far as `call_next()`, which unwinds them as a question does. So no hook is given a
result that it has already worked on, and none is held open while the call waits.

The task also puts a hook's questions to the user, who must not get them twice. So here
a hook ends at its first question, and the hooks inside it still have their say. What
one of those returns is withheld, since the hook that ended might have changed it.
"""

from functools import partial
from typing import Any, NoReturn

from arbormcp._core.call.call import Call
from arbormcp._core.call.context import Context
from arbormcp._core.call.invoke import Chain
from arbormcp._core.call.questions import InterimResult, RerunHandler
from arbormcp._core.call.replies import raise_masked
from arbormcp._core.methods.tools import USUAL_STEPS
from arbormcp._declare.definitions import Tool
from arbormcp._declare.node import CallNext, Middleware, mounted_nodes
from arbormcp._wire.errors import ToolError

WITHHELD = "The server's middleware did not let this call through."


async def pass_middleware(call: Call, tool: Tool) -> None:
    """Return if it may join. Else raise a hook's error, or its own `InterimResult`."""
    nodes = call.services.node, *mounted_nodes(tool)
    if not any(node.middleware for node in nodes):
        return
    stand_in = call.with_own_questions()
    stand_in.fetch_answers = _unwind  # type: ignore[method-assign]
    stand_in.detached = True  # So that binding its arguments starts no task.
    timeout = call.timeout
    call.allow(call.services.limits.call_timeout)
    try:
        arguments = stand_in.arguments = USUAL_STEPS.bind(stand_in, tool, call.params)
        hooks = _HooksAlone(stand_in, tool, arguments, USUAL_STEPS)
        stand_in.around_hook = hooks.past_questions  # For ported middleware.
        result = await hooks.run()
    except BaseException as error:
        raise_masked(call, error)
    else:
        if not hooks.is_let_through:
            raise InterimResult(result)
    finally:
        call.allow(timeout)


def _unwind() -> NoReturn:
    raise RerunHandler


class _HooksAlone(Chain[Tool]):
    """A chain with no handler at its end, in which no question is asked."""

    is_let_through = False

    async def _innermost(self, context: Context) -> NoReturn:
        self.is_let_through = True
        raise RerunHandler

    async def _through(
        self, hook: Middleware, context: Context, call_next: CallNext
    ) -> Any:
        checked = partial(super()._through, hook, context, call_next)
        return await self.past_questions(checked, call_next)

    async def past_questions(self, hook: CallNext, call_next: CallNext) -> Any:
        """What the hook returns. If it asks, the next one may only pass or refuse."""
        try:
            return await hook()
        except* RerunHandler:
            pass
        if self.is_let_through:
            raise RerunHandler
        self._call.questions = None  # An open one would void what the next hook says.
        await call_next()
        if self.is_let_through:  # A hook has caught the unwinding.
            raise RerunHandler
        raise ToolError(WITHHELD)
