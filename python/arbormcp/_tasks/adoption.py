"""Makes a task of a call that is running already, so that it can be handed over.

A handler that waits for the user in the middle of its work cannot be run again. So the
call keeps running, with a `Task` for its peer, and a copy of it takes over the request:
the copy waits for the task like any other request, and is what the client can cancel.
"""

from functools import partial

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import InterimResult
from arbormcp._core.call.replies import failure_reply, refuse, reply
from arbormcp._declare.definitions import Tool
from arbormcp._wire.ambient import current_call
from arbormcp._wire.errors import ToolError

from .runner import Runner
from .task import Task
from .waiting import Wait


def adopt(runner: Runner, call: Call, tool: Tool) -> None:
    """It awaits nothing, so the call can neither end nor be stopped halfway through."""
    in_flight = runner.run.in_flight
    request = in_flight.part_from_request(call)
    task = runner.new_task(request, tool, runner.keys.of(call, tool))
    task.call, call.peer, call.detached = call, task, True
    call.asker = call.background = task
    replies: list[bytes | None] = []
    ended = anyio.Event()

    def deliver(call: Call, reply: bytes | None) -> None:
        if reply is None:  # A transport has stopped it, for a client that left.
            task.record.move("cancelled")
        replies.append(reply)
        ended.set()

    async def outcome() -> bytes | None:
        try:
            await ended.wait()
        finally:
            if not replies:  # MCP_TASK_TTL has passed.
                in_flight.stop(call)
        return replies[0]

    async def serve_request() -> None:
        if request.stopped:  # Before it could begin to wait.
            runner.on_cancel(task.record.id)
        await in_flight.run(request, partial(_answer, runner, task))

    in_flight.redirect(call, deliver)
    runner.follow(task, outcome)
    call.timer.loop.start_task(serve_request)


async def _answer(runner: Runner, task: Task, request: Call) -> bytes:
    current_call.set(request)
    try:
        return reply(request, await Wait(runner, request, None).result_of_own(task))
    except InterimResult as interim:
        return reply(request, interim.result)
    except ToolError as error:
        return failure_reply(request, str(error))
    except Exception as error:
        return refuse(request, error)
