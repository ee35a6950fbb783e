"""The only place that calls a handler."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio

from arbormcp._declare.definitions import Definition
from arbormcp._log.logger import get_logger
from arbormcp._support.cancellation import being_cancelled
from arbormcp._support.signing import random_id
from arbormcp._threads.managers import can_run_within, entered, run_within
from arbormcp._wire.errors import (
    RATE_LIMITED,
    Declined,
    NotFound,
    Refusal,
    RPCError,
    ToolError,
)
from arbormcp._wire.params import Params, Resumable

from .call import Call
from .context import Context
from .questions import Interim, Unwind, inputs_of

log = get_logger("arbormcp")

_DELIBERATE = ToolError, RPCError, NotFound, Declined


async def invoke(
    call: Call,
    definition: Definition,
    params: Params,
    bind: Callable[[Call, Any, Any], dict[str, Any]],
) -> Any:
    """Run a handler to its end, through as many rounds of questions as it needs.

    `bind` makes its arguments, afresh for each round. Only arbormcp's own exceptions come out.
    """
    engine = call.engine
    call.name = definition.name
    if definition.scopes:
        call.peer.authorize(definition)
    if call.task is None:
        engine.check_room()
        if engine.limits.calls_per_minute is not None:
            await _count_call(call, engine.limits.calls_per_minute)
        if isinstance(params, Resumable) and (
            params.request_state is not None or params.input_responses
        ):
            engine.rounds.resume(call, params)
    while True:
        seconds = definition.timeout or (
            math.inf if call.task else engine.limits.call_timeout
        )
        if call.scope is None:
            call.timeout = seconds
        else:
            call.allow(seconds)
        try:
            arguments = bind(call, definition, params)
            if (
                engine.node.middleware
                or definition.mounts
                or definition.binding
                or not definition.is_async
            ):
                value = await _through_middleware(call, definition, arguments)
            elif (parameter := definition.arguments.context_name) is None:
                value = await definition.function(**arguments)
            else:
                value = await definition.function(
                    **arguments, **{parameter: Context(call, engine.node, arguments)}
                )
            # A handler that caught the unwinding has built its result on an answer that it never got.
            if call.inputs is None or not call.inputs.questions:
                return value
        except BaseException as error:
            raise_masked(call, error)
        await _fetch_answers(call, params)


async def _count_call(call: Call, allowed: int) -> None:
    count, remaining = await call.engine.broadcasts.store.count(
        f"calls:{call.peer.owner}", 60
    )
    if count > allowed:
        wait = max(1, math.ceil(remaining))
        raise Refusal(
            RATE_LIMITED,
            f"The limit is {allowed} calls a minute. Retry in {wait} s.",
            {"retryAfter": wait},
        )


def _through_middleware(
    call: Call, definition: Definition, arguments: dict[str, Any]
) -> Awaitable[Any]:
    nodes = call.engine.node, *definition.mounts
    proceed: Callable[[], Awaitable[Any]] = partial(
        _handle, call, definition, Context(call, nodes[-1], arguments)
    )
    for node in reversed(nodes):
        for hook in reversed(node.middleware):
            proceed = partial(hook, Context(call, node, arguments), proceed)
    return proceed()


async def _handle(call: Call, definition: Definition, context: Context) -> Any:
    threads, binding, arguments = (
        call.engine.threads,
        definition.binding,
        context.arguments,
    )
    if definition.arguments.context_name is not None:
        arguments = {**arguments, definition.arguments.context_name: context}
    if binding is None:
        handler = partial(definition.function, **arguments)
    elif not binding.per_request:
        handler = partial(definition.function, binding.instance, **arguments)
    else:
        instance = await (
            binding.resolve() if binding.is_async else threads.run(binding.resolve)
        )
        handler = partial(definition.function, instance, **arguments)
        if not definition.is_async and can_run_within(threads, instance):
            return await run_within(threads, instance, handler)
        async with _entered_for(call, instance):
            return await (handler() if definition.is_async else threads.run(handler))
    return await (handler() if definition.is_async else threads.run(handler))


@asynccontextmanager
async def _entered_for(call: Call, instance: Any) -> AsyncIterator[None]:
    with anyio.CancelScope() as cleanup:
        async with entered(call.engine.threads, instance, urgent=False):
            try:
                yield
            finally:
                # Raising the shield of an outer scope, since a new one could cross the instance's own scopes.
                cleanup.shield = True
                cleanup.deadline = (
                    anyio.current_time() + call.engine.limits.cleanup_timeout
                )
    if cleanup.cancelled_caught:
        raise TimeoutError(
            f"{type(instance).__qualname__} did not close in time (MCP_CLEANUP_TIMEOUT)"
        )


def raise_masked(call: Call, error: BaseException) -> None:
    """Return if the handler only unwound; else raise what the client may see."""
    leaves = list(_leaves(error))
    cancelled = anyio.get_cancelled_exc_class()
    if any(isinstance(leaf, KeyboardInterrupt | GeneratorExit) for leaf in leaves):
        raise error
    if being_cancelled() and (
        cancellations := [leaf for leaf in leaves if isinstance(leaf, cancelled)]
    ):
        if not all(
            isinstance(leaf, (cancelled, Unwind, *_DELIBERATE)) for leaf in leaves
        ):
            log.error("A handler failed while it was being cancelled", exc_info=error)
        raise cancellations[0]
    failures = [leaf for leaf in leaves if not isinstance(leaf, Unwind)]
    if not failures:
        return
    if all(isinstance(leaf, _DELIBERATE) for leaf in failures):
        raise failures[0]
    raise ToolError(incident(call, error))


def incident(call: Call, error: BaseException) -> str:
    """Log an unexpected failure, and give the text that stands in for it."""
    id = random_id(6)
    log.error("Incident %s", id, exc_info=error)
    call.peer.on_masked_error(error)
    return (
        f"An internal error occurred (incident {id}). The server's log has the details."
    )


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


async def _fetch_answers(call: Call, params: Params) -> None:
    engine, inputs = call.engine, inputs_of(call)
    if not isinstance(params, Resumable):
        raise ToolError(
            f"{call.method} cannot ask the client; only tools, resources and prompts can."
        )
    call.allow(math.inf)
    if call.task is not None:
        await engine.tasks.ask(call.task, inputs)
    elif not call.revision.stateless:
        await engine.server_requests.ask(call)
    elif inputs.questions:
        raise engine.rounds.suspend(call, params)
    else:
        raise Interim(await engine.tasks.start(call))
