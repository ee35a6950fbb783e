"""Asks middleware before a call joins or cancels a task, since it may refuse this one.

The task's own run passes through the hooks in full. For a call that joins it they run
as far as `call_next()`, which unwinds them as a question does. So no hook is given a
result that it has already worked on, and none is held open while the call waits.
"""

from typing import NoReturn

from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import Chain
from arbormcp._core.call.questions import InterimResult, RerunHandler
from arbormcp._core.call.replies import raise_masked
from arbormcp._core.methods.tools import USUAL_STEPS
from arbormcp._declare.definitions import Tool
from arbormcp._declare.node import mounted_nodes


async def pass_middleware(call: Call, tool: Tool) -> None:
    """Return if it may join. Else raise a hook's error, or its own `InterimResult`."""
    nodes = call.services.node, *mounted_nodes(tool)
    if not any(node.middleware for node in nodes):
        return
    is_let_through = False

    def unwind(*_: object) -> NoReturn:
        nonlocal is_let_through
        is_let_through = True
        raise RerunHandler

    # The task puts a hook's questions to the user, who must not get them twice.
    stand_in = call.with_own_questions()
    stand_in.fetch_answers = unwind  # type: ignore[method-assign]
    stand_in.detached = True  # So that binding its arguments starts no task.
    timeout = call.timeout
    call.allow(call.services.limits.call_timeout)
    try:
        arguments = stand_in.arguments = USUAL_STEPS.bind(stand_in, tool, call.params)
        steps = replace(USUAL_STEPS, guard=unwind)
        result = await Chain(stand_in, tool, arguments, steps).run()
    except BaseException as error:
        raise_masked(call, error)
    else:
        if not is_let_through:
            raise InterimResult(result)
    finally:
        call.allow(timeout)
