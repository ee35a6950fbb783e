"""The gate: the only way to a handler.

In order: scopes, limits, arguments, middleware, confirmation, providers, the handler,
and the check of its result.
"""

import math

from arbormcp._wire.errors import RATE_LIMITED, Refusal, ToolError
from arbormcp._wire.messages import Result
from arbormcp._wire.params import Params, Resumable

from .call import Call
from .handler import D, Steps, handle
from .masking import raise_masked
from .middleware import Chain
from .questions import InterimResult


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
            services.stateless_asker.resume(call, params)
    timeout = definition.timeout
    if timeout is None:
        timeout = math.inf if call.detached else services.limits.call_timeout
    while True:
        call.allow(timeout)
        try:
            arguments = call.arguments = steps.bind(call, definition, params)
            if services.node.middleware or definition.mounts:
                return await Chain(call, definition, arguments, steps).run()
            _, result = await handle(call, definition, arguments, steps)
            return result
        except BaseException as error:
            raise_masked(call, error)
        await _fetch_answers(call, params)


async def count_call(call: Call, allowed: int) -> None:
    """Raises a refusal once the caller has had its calls for this minute."""
    count, remaining = await call.services.store.count(f"calls:{call.peer.owner}", 60)
    if count > allowed:
        wait = max(1, math.ceil(remaining))
        message = f"The limit is {allowed} calls a minute. Retry in {wait} s."
        raise Refusal(RATE_LIMITED, message, {"retryAfter": wait})


async def _fetch_answers(call: Call, params: Params) -> None:
    """The handler has unwound, to ask or to detach."""
    services = call.services
    if not isinstance(params, Resumable):
        raise ToolError(
            f"{call.method} cannot ask the client; "
            "only tools, resources and prompts can."
        )
    call.allow(math.inf)
    detacher = services.detacher
    if not call.open_questions().open and detacher and detacher.can_start(call):
        raise InterimResult(await detacher.start(call))
    if call.asker is not None:
        await call.asker.ask(call, params)
    elif call.revision.stateless:
        await services.stateless_asker.ask(call, params)
    else:
        await services.session_asker.ask(call, params)
