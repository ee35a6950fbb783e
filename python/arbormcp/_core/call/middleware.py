"""Runs a handler inside the middleware of its server, and of those that mount it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic

from arbormcp._declare.node import CallNext, ServerNode
from arbormcp._wire.messages import Result

from .call import Call
from .context import Context
from .handler import D, Steps, check_questions, checked, handle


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
        nodes: tuple[ServerNode, ...] = (call.services.node, *self._definition.mounts)
        contexts = [Context(call, node, self._arguments) for node in nodes]
        proceed: CallNext = partial(self._innermost, contexts[-1])
        if call.is_mcp:
            for node, context in zip(reversed(nodes), reversed(contexts), strict=True):
                for hook in reversed(node.middleware):
                    proceed = partial(self._through, partial(hook, context, proceed))
                    self._has_hooks = True
        await proceed()
        return self._result

    async def _innermost(self, context: Context) -> Any:
        self._value, self._result = await handle(
            self._call, self._definition, self._arguments, self._steps, context
        )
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

    async def _through(self, hook: Callable[[], Awaitable[Any]]) -> Any:
        """What a hook returns is checked inside the next one out."""
        value = await hook()
        unchanged = value is self._value and isinstance(value, _IMMUTABLE)
        if unchanged and isinstance(value, _Expired):
            check_questions(self._call)
        elif not unchanged or self._call.questions is not None:
            self._value, self._result = checked(
                self._call, self._definition, self._steps, value
            )
        return self._value
