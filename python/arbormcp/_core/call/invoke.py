"""The gate: the only way to a handler.

In order: scopes, limits, arguments, middleware, confirmation, providers, the handler,
and the check of its result.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import tee
from typing import Any, Generic, NoReturn, TypeVar

import anyio
from msgspec import Struct

from arbormcp._declare.arguments import INLINE_BYTES
from arbormcp._declare.definitions import Definition, Method, Tool
from arbormcp._declare.node import CallNext, Middleware, mounted_nodes
from arbormcp._loops.loop import Shield
from arbormcp._schema.iterators import keeping_items, refill
from arbormcp._support.tuning import keep_large_blocks
from arbormcp._wire.errors import RATE_LIMITED, Error, Refusal, RPCError, ToolError
from arbormcp._wire.messages import Result, is_tool_error
from arbormcp._wire.params import Params, Resumable

from .call import Call
from .context import Context
from .dependencies import DependencyScope, ReturnedError
from .plain_dependencies import PlainScope
from .questions import InterimResult, RerunHandler
from .replies import (
    check_size,
    may_write,
    raise_masked,
    saved_work,
    unfinished,
)

D = TypeVar("D", bound=Definition)

_NOT_UNDONE = "Work that its dependencies cannot roll back may have been saved."

# One at a time: each thread that computes takes its turns at the GIL from the loop.
_large_arguments = threading.Lock()


class Steps(Struct, Generic[D], frozen=True):
    """What one method does around a handler."""

    bind: Callable[[Call, D, Any], dict[str, Any]]
    """Makes the arguments from the params, afresh for each round."""
    render: Callable[[Call, D, Any], Result]
    """Checks the handler's value, and makes the result of it."""
    guard: Callable[[Call, D], None] | None = None
    """May refuse or ask, after middleware and before any provider."""


async def invoke(call: Call, definition: D, params: Params, steps: Steps[D]) -> Result:
    """Run a handler to its end, through as many rounds of questions as it needs.

    Only arbormcp's own exceptions and cancellation come out.
    """
    services = call.services
    call.name, call.definition, call.params = definition.name, definition, params
    if definition.scopes:
        call.peer.authorize(definition.scopes)
    if not call.admitted:
        services.admit(call)
        if services.limits.calls_per_minute is not None:
            await count_call(call, services.limits.calls_per_minute)
        if params.resumes:
            assert isinstance(params, Resumable)
            await services.stateless_asker.resume(call, params)
        if definition.name in services.asking_tools and services.fallback_asker:
            await services.fallback_asker.rejoin(call)
    timeout = definition.timeout
    if timeout is None:
        background = call.background
        timeout = background.timeout if background else services.limits.call_timeout
    while True:
        call.allow(timeout)
        try:
            if len(call.body) <= definition.arguments.inline_bytes:
                arguments = steps.bind(call, definition, params)
            else:
                arguments = await _bind_in_thread(call, definition, params, steps)
            call.arguments = arguments
            if services.node.middleware or definition.mounts:
                return await Chain(call, definition, arguments, steps).run()
            _, result = await handle(call, definition, arguments, steps)
            return result
        except BaseException as error:
            if call.background is not None:
                call.background.note_failure(error)
            if call.has_begun_commit:
                _raise_after_commit(call, error)
            raise_masked(call, error)
        await _fetch_answers(call, params)


async def _bind_in_thread(
    call: Call, definition: D, params: Params, steps: Steps[D]
) -> dict[str, Any]:
    def bind() -> dict[str, Any]:
        with _large_arguments if len(call.body) > INLINE_BYTES else nullcontext():
            if call.stopped:  # While it waited for its turn.
                raise ToolError(unfinished(call))
            return steps.bind(call, definition, params)

    keep_large_blocks(len(call.body))
    arguments: dict[str, Any] = await call.services.threads.run(bind)
    return arguments


async def count_call(call: Call, allowed: int) -> None:
    """Raises a refusal once the caller has had its calls for this minute."""
    count, remaining = await call.services.store.count(f"calls:{call.peer.owner}", 60)
    if count > allowed:
        wait = max(1, math.ceil(remaining))
        message = f"The limit is {allowed} calls a minute. Retry in {wait} s."
        raise Refusal(RATE_LIMITED, message, {"retryAfter": wait})


def _raise_after_commit(call: Call, error: BaseException) -> NoReturn:
    """The handler must not run again, and the error must not hide what was saved."""
    try:
        raise_masked(call, error)
    except Error as failure:
        if not isinstance(call.definition, Tool | Method):
            raise  # A read, of which nobody expects to hear that it was saved.
        text = f"{str(failure).strip()}\n{saved_work(call)}".lstrip()
        # A code such as 429 would tell the client that nothing ran, and to retry.
        if isinstance(failure, RPCError) and failure.code < 0:
            raise RPCError(failure.code, text, failure.data) from None
        raise ToolError(text) from None
    raise ToolError(
        f"{saved_work(call)} Its result was lost to a question that came afterwards, "
        "and the call was not repeated. Middleware has to ask before call_next()."
    )


async def _fetch_answers(call: Call, params: Params) -> None:
    """The handler has unwound, to ask or to detach."""
    if not isinstance(params, Resumable):
        raise ToolError(
            f"{call.method} cannot ask the client; "
            "only tools, resources and prompts can."
        )
    call.allow(math.inf)
    detacher = None if call.open_questions().open else call.services.detacher
    if detacher and detacher.can_hold(call):
        raise InterimResult(await detacher.start(call))
    await call.fetch_answers()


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
    try:
        if context is None and call.questions is None:
            # No middleware looks at the outcome, so the reply can check its size.
            return value, steps.render(call, definition, value)
        return checked(call, definition, steps, value)
    except ToolError:
        _note_lost_result(call)
        raise


def _note_lost_result(call: Call) -> None:
    """It has no provider to roll back, and the model must not simply try again."""
    if call.commit == "none" and may_write(call.definition):
        call.commit = "uncertain"


async def _handle_supplied(
    call: Call,
    definition: D,
    arguments: dict[str, Any],
    steps: Steps[D],
    context: Context | None,
) -> tuple[Any, Result]:
    """The same, between the two halves of its providers."""
    # Entered now and raised later, since a scope entered for the cleanup would cross
    # those that providers hold. Only an anyio scope holds against middleware's own.
    shield: Shield
    if context is None:
        context = Context(call, call.services.node, arguments)
        shield = call.timer.loop.new_shield()
    else:
        shield = anyio.CancelScope()
    is_plain = not definition.is_async and _is_all_plain(call, definition)
    scope = (PlainScope if is_plain else DependencyScope)(call, context)
    failure: BaseException | None = None
    with shield:
        try:
            return await scope.perform(_run(call, definition, arguments, steps, scope))
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                if scope.needs_closing:
                    await _close(call, scope, shield, failure)
            finally:
                scope.release()
                del failure  # Its traceback holds this frame.
    raise AssertionError("The shield is never cancelled, so it catches nothing.")


def _is_all_plain(call: Call, definition: Definition) -> bool:
    """Whether no step can need the event loop, and there are threads to run them."""
    binding = definition.binding
    if call.peer.overrides or (binding is not None and binding.per_request):
        return False
    for provider in definition.arguments.providers.values():
        if not provider.is_plain:
            return False
    return call.services.threads.size > 0


async def _run(
    call: Call,
    definition: D,
    arguments: dict[str, Any],
    steps: Steps[D],
    scope: DependencyScope,
) -> tuple[Any, Result]:
    """Open the providers, call the handler, and check its value."""
    function = definition.function
    if definition.binding is not None:
        scope.owner = await scope.instance(definition.binding)
        function = partial(function, scope.owner)
    supplied = await scope.provide(definition.arguments.providers)
    supplied.update(arguments)
    value = await scope.run(function, definition.is_async, supplied)
    if call.stopped:  # It outran its cancellation, and must not commit.
        raise ToolError(unfinished(call))
    try:
        value, result = checked(call, definition, steps, value)
    except ToolError as error:
        if not scope.needs_closing:
            _note_lost_result(call)
        elif may_write(definition) and not call.has_begun_commit:
            # A provider need not be a transaction: an HTTP client is none.
            error.args = (f"{error}\n{call.name} did run. {_NOT_UNDONE}",)
        raise
    if type(result) is dict and definition.kind == "tool":
        scope.returned_error = ReturnedError.of(result)
    return value, result


async def _close(
    call: Call, scope: DependencyScope, shield: Shield, failure: BaseException | None
) -> None:
    """The outcome is settled, so only the cleanup time-out may cut this short."""
    timeout, deadline = call.timeout, call.deadline
    shield.shield = True
    call.cleanup = shield
    call.allow(call.services.limits.cleanup_timeout)
    if call.timed_out:
        call.timeout = timeout  # The reply names the limit that was passed.
    try:
        await scope.close(failure)
    finally:
        call.cleanup = None
        if not call.timed_out:
            call.timeout = timeout
        call.deadline = deadline
        call.timer.check_by(deadline)


def checked(
    call: Call, definition: D, steps: Steps[D], value: Any
) -> tuple[Any, Result]:
    """Raise now whatever would fail the call later, while it can still roll back."""
    if call.questions is not None:
        check_questions(call)
    rendered = value
    if hasattr(value, "__next__") and isinstance(value, Iterator):
        value, rendered = tee(value)  # Middleware gets it unread.
    if call.drained is None:
        result = steps.render(call, definition, rendered)
    else:
        result = keeping_items(call.drained, steps.render, call, definition, rendered)
        if call.drained:
            refill(value, call.drained)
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


def _has_written(definition: Definition, result: Result) -> bool:
    """Whether a handler that has returned may have changed something for good."""
    if isinstance(definition, Tool):
        return not (definition.is_read_only or is_tool_error(result))
    return isinstance(definition, Method)


class _Expired:
    """Middleware gets this for a value that could be read only before its cleanup."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<a result that expired when its dependencies closed>"


# Middleware cannot change these in place, so one check of them is enough.
_IMMUTABLE = str, bytes, int, float, type(None), _Expired


class Chain(Generic[D]):
    """One run of a handler through the hooks, the outermost server's first."""

    def __init__(
        self, call: Call, definition: D, arguments: dict[str, Any], steps: Steps[D]
    ) -> None:
        self._call = call
        self._definition = definition
        self._arguments = arguments
        self._steps = steps
        self._value: Any = self  # What `_result` was made of. Nothing yet.
        self._result: Result = b""
        self._has_hooks = False

    async def run(self) -> Result:
        call = self._call
        nodes = (call.services.node, *mounted_nodes(self._definition))
        contexts = [Context(call, node, self._arguments) for node in nodes]
        proceed: CallNext = partial(self._innermost, contexts[-1])
        if call.is_mcp:
            for node, context in zip(reversed(nodes), reversed(contexts), strict=True):
                for hook in reversed(node.middleware):
                    proceed = partial(self._through, hook, context, proceed)
                    self._has_hooks = True
        if self._has_hooks:
            call.drained = {}
        await proceed()
        return self._result

    async def _innermost(self, context: Context) -> Any:
        self._value, self._result = await handle(
            self._call, self._definition, self._arguments, self._steps, context
        )
        if self._call.commit == "none" and _has_written(self._definition, self._result):
            self._call.commit = "uncertain"
        arguments = self._definition.arguments
        has_dependencies = len(arguments.providers) > bool(arguments.context_name)
        can_expire = has_dependencies and not isinstance(self._value, _IMMUTABLE)
        if can_expire and self._has_hooks:
            self._value = self._if_readable(self._value)
        return self._value

    def _if_readable(self, value: Any) -> Any:
        """An ORM's rows end with their session, and the call has committed by now."""
        check = partial(checked, self._call, self._definition, self._steps)
        try:
            value, result = check(value)
            if result != self._result:
                value, again = check(value)
                if again == result:  # Else it differs each time, as a timestamp does.
                    return _Expired()
        except Exception:
            return _Expired()
        return value

    async def _through(
        self, hook: Middleware, context: Context, call_next: CallNext
    ) -> Any:
        """What a hook returns is checked inside the next one out."""
        value = await hook(context, call_next)
        unchanged = value is self._value and isinstance(value, _IMMUTABLE)
        if unchanged and isinstance(value, _Expired):
            check_questions(self._call)
        elif not unchanged or self._call.questions is not None:
            self._value, self._result = checked(
                self._call, self._definition, self._steps, value
            )
        return self._value
