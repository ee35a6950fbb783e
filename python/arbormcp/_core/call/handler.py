"""One run of a handler: confirmation, providers, the function, its result's check."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import tee
from typing import Any, Generic, NamedTuple, TypeVar

import anyio

from arbormcp._declare.definitions import Definition
from arbormcp._loops.loop import Shield
from arbormcp._wire.errors import Error, ToolError
from arbormcp._wire.messages import Result

from .call import Call
from .context import Context
from .dependencies import DependencyScope, ReturnedError
from .questions import RerunHandler
from .replies import check_size, unfinished

D = TypeVar("D", bound=Definition)


class Steps(NamedTuple, Generic[D]):
    """What one method does around a handler."""

    bind: Callable[[Call, D, Any], dict[str, Any]]
    """Makes the arguments from the params, afresh for each round."""
    render: Callable[[Call, D, Any], Result]
    """Checks the handler's value, and makes the result of it."""
    guard: Callable[[Call, D], None] | None = None
    """May refuse or ask, after middleware and before any provider."""


async def handle(
    call: Call,
    definition: D,
    arguments: dict[str, Any],
    steps: Steps[D],
    context: Context | None = None,
) -> tuple[Any, Result]:
    """The handler's value, and the result that it makes. Middleware has `context`."""
    if steps.guard is not None:
        steps.guard(call, definition)
    function, binding = definition.function, definition.binding
    providers = definition.arguments.providers
    if providers or binding is not None:
        parameter = definition.arguments.context_name
        has_dependencies = len(providers) > (parameter is not None)
        if has_dependencies or (binding is not None and binding.per_request):
            return await _handle_supplied(call, definition, arguments, steps, context)
        if parameter is not None:
            own = context or Context(call, call.services.node, arguments)
            arguments = {**arguments, parameter: own}
        if binding is not None:
            instance = call.services.state.instances.get(binding, binding.instance)
            function = partial(function, instance)
    if definition.is_async:
        value = await function(**arguments)
    else:
        value = await call.services.threads.run(partial(function, **arguments))
    if context is None and call.questions is None:
        # No middleware looks at the outcome, so the reply can check its size.
        return value, steps.render(call, definition, value)
    return checked(call, definition, steps, value)


async def _handle_supplied(
    call: Call,
    definition: D,
    arguments: dict[str, Any],
    steps: Steps[D],
    context: Context | None,
) -> tuple[Any, Result]:
    """The same, between the two halves of its providers."""
    services, function, binding = call.services, definition.function, definition.binding
    # Entered now and raised later, since a scope entered for the cleanup would cross
    # those that providers hold. Only an anyio scope holds against middleware's own.
    shield: Shield
    if context is None:
        context = Context(call, services.node, arguments)
        shield = call.alarm.loop.new_shield()
    else:
        shield = anyio.CancelScope()
    supplies = DependencyScope(call, context)
    failure: BaseException | None = None
    with shield:
        try:
            if binding is not None:
                supplies.owner = await supplies.instance(binding)
                function = partial(function, supplies.owner)
            supplied = await supplies.provide(definition.arguments.providers)
            supplied.update(arguments)
            value = await supplies.run(function, definition.is_async, supplied)
            if call.stopped:  # It outran its cancellation, and must not commit.
                raise ToolError(unfinished(call))
            value, result = checked(call, definition, steps, value)
            if type(result) is dict and definition.kind == "tool":
                failure = ReturnedError.of(result)
            return value, result
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                if supplies.needs_closing:
                    await _close(call, supplies, shield, failure)
            finally:
                supplies.release()
                del failure  # Its traceback holds this frame.
    raise AssertionError("The shield is never cancelled, so it catches nothing.")


async def _close(
    call: Call, supplies: DependencyScope, shield: Shield, failure: BaseException | None
) -> None:
    """The outcome is settled, so only the cleanup time-out may cut this short."""
    timeout, deadline = call.timeout, call.deadline
    shield.shield = True
    call.cleanup = shield
    call.allow(call.services.limits.cleanup_timeout)
    if call.timed_out:
        call.timeout = timeout  # The reply names the limit that was passed.
    try:
        await supplies.close(failure)
    finally:
        call.cleanup = None
        if not call.timed_out:
            call.timeout = timeout
        call.deadline = deadline
        call.alarm.ring_by(deadline)


def checked(
    call: Call, definition: D, steps: Steps[D], value: Any
) -> tuple[Any, Result]:
    """Raise now whatever would fail the call later, while it can still roll back."""
    if call.questions is not None:
        check_questions(call)
    rendered = value
    if hasattr(value, "__next__") and isinstance(value, Iterator):
        value, rendered = tee(value)  # Middleware gets it unread.
    result = steps.render(call, definition, rendered)
    check_size(call, result)
    return value, result


def check_questions(call: Call) -> None:
    questions = call.questions
    if questions is None:
        return
    if questions.open:
        # It caught the exception, and built on an answer that it never got.
        raise RerunHandler
    if questions.unawaited:
        raise Error(f"{call.name} did not await a question. Write `await ctx.elicit`.")
