"""The parameters that the server fills: contexts, `Resolve` and FastMCP's `Depends`."""

import inspect
from collections.abc import Awaitable, Callable, Collection
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
)
from dataclasses import dataclass
from typing import Any, get_origin

import arbormcp
from arbormcp._support.callables import Function

from . import _context as contexts
from . import _questions as questions
from ._context import Context
from ._dialect import Dialect
from ._errors import InvalidSignature, ToolError
from ._questions import AcceptedElicitation, ElicitationResult
from ._refusals import StandIn, advice_about, unsupported
from ._signatures import as_async, members, name_of, peeled, signature_of

_FRAMEWORKS = ("mcp.server.", "fastmcp.", "uncalled_for.", "docket.")


@dataclass(frozen=True)
class Resolve:
    """`Annotated[T, Resolve(function)]`: the parameter gets what `function` gives."""

    fn: Function


@dataclass(frozen=True)
class Dependency:
    """The default of a parameter that gets what `factory` gives."""

    factory: Function


def Depends(factory: Function) -> Any:
    """FastMCP's: call `factory` once for each request, entering a context manager."""
    return Dependency(factory)


def CurrentContext() -> Any:
    """The default of a parameter that gets the `Context`."""
    return Dependency(contexts.get_context)


def CurrentFastMCP() -> Any:
    """The default of a parameter that gets the server."""
    return Dependency(contexts.get_server)


def CurrentRequest() -> Any:
    """The default of a parameter that gets the HTTP request, and fails on stdio."""
    return Dependency(contexts.get_http_request)


def CurrentHeaders() -> Any:
    """The default of a parameter that gets the HTTP headers."""
    return Dependency(lambda: contexts.get_http_headers(include={"authorization"}))


def CurrentAccessToken() -> Any:
    """The default of a parameter that gets the caller. Without one the call fails."""
    return Dependency(_required_token)


def TokenClaim(name: str) -> Any:
    """The default of a parameter that gets one claim. Without it the call fails."""
    return Dependency(lambda: str(_required_token().claims[name]))


def _required_token() -> contexts.AccessToken:
    token = contexts.get_access_token()
    if token is None:
        raise RuntimeError("No access token found: the caller is not authenticated.")
    return token


class HandlerRun:
    """One run of a handler: its arguments, and what has been worked out for it."""

    def __init__(self, context: Context, arguments: dict[str, Any]) -> None:
        self.context = context
        self.arguments = arguments
        self.cleanup = AsyncExitStack()
        self.known: dict[Function, Any] = {}


Supplier = Callable[[HandlerRun], Awaitable[Any]]


def takes_context(parameter: inspect.Parameter) -> bool:
    """Whether the parameter is annotated with the ported `Context`."""
    return _is_annotated(parameter, Context)


class Suppliers:
    """Works out, when a function is declared, where each supplied value comes from."""

    def __init__(self, dialect: Dialect, argument_names: Collection[str]) -> None:
        self._dialect = dialect
        self._argument_names = argument_names
        self._within: list[Function] = []

    def supplier(self, parameter: inspect.Parameter) -> Supplier | None:
        """None for an argument that the caller sends."""
        hint, notes = peeled(parameter.annotation)
        for marker in (parameter.default, *notes):
            if isinstance(marker, Dependency):
                return self._dependency(marker.factory)
            if isinstance(marker, Resolve):
                return self._resolver(parameter.name, marker.fn, hint)
            if isinstance(marker, StandIn):
                raise unsupported(type(marker).__name__, advice_about(marker))
        if takes_context(parameter):
            return _context
        if _is_annotated(parameter, arbormcp.Context):
            return _native_context
        _refuse_foreign(parameter)
        return None

    def _dependency(self, factory: Function) -> Supplier:
        call = self._caller(factory, threaded=False)

        async def supply(run: HandlerRun) -> Any:
            if factory not in run.known:
                run.known[factory] = await _entered(await call(run), run.cleanup)
            return run.known[factory]

        return supply

    def _resolver(self, name: str, resolver: Function, hint: Any) -> Supplier:
        call = self._caller(resolver, threaded=True)
        wants_outcome = any(_is_class(arm, ElicitationResult) for arm in members(hint))

        async def supply(run: HandlerRun) -> Any:
            if resolver not in run.known:
                run.known[resolver] = await self._outcome(run, await call(run))
            outcome = run.known[resolver]
            if wants_outcome:
                return outcome
            if outcome.action != "accept":
                raise ToolError(
                    f"Resolver for parameter {name!r} could not resolve: "
                    f"elicitation was {outcome.action}"
                )
            return outcome.data

        return supply

    async def _outcome(self, run: HandlerRun, value: Any) -> ElicitationResult[Any]:
        native = run.context.native
        if isinstance(value, questions.Elicit):
            dialect = self._dialect
            return await questions.elicit(native, dialect, value.message, value.schema)
        if isinstance(value, questions.Sample):
            value = await questions.create_message(
                native, value.messages, **value.options
            )
        elif isinstance(value, questions.ListRoots):
            value = await questions.list_roots(native)
        return AcceptedElicitation(value)

    def _caller(self, function: Function, *, threaded: bool) -> Supplier:
        """Calls `function` with what it asks for in its turn."""
        if function in self._within:
            raise InvalidSignature(f"{name_of(function)} depends on itself.")
        self._within.append(function)
        suppliers = {}
        for parameter in _parameters(function):
            supplier = self.supplier(parameter)
            if supplier is None and self._dialect.is_sdk:
                supplier = self._argument(function, parameter.name)
            if supplier is not None:
                suppliers[parameter.name] = supplier
        self._within.pop()
        call = as_async(function, threaded=threaded)

        async def supply(run: HandlerRun) -> Any:
            values = {name: await one(run) for name, one in suppliers.items()}
            return await call(**values)

        return supply

    def _argument(self, function: Function, name: str) -> Supplier:
        if name not in self._argument_names:
            raise InvalidSignature(
                f"{name_of(function)}: {name!r} is no Context, no Resolve(...) and "
                "no argument of the tool."
            )

        async def supply(run: HandlerRun) -> Any:
            return run.arguments[name]

        return supply


async def _context(run: HandlerRun) -> Context:
    return run.context


async def _native_context(run: HandlerRun) -> arbormcp.Context:
    return run.context.native


async def _entered(value: Any, cleanup: AsyncExitStack) -> Any:
    if isinstance(value, AbstractAsyncContextManager):
        return await cleanup.enter_async_context(value)
    if isinstance(value, AbstractContextManager):
        return cleanup.enter_context(value)
    return value


def _parameters(function: Function) -> list[inspect.Parameter]:
    try:
        return list(signature_of(function).parameters.values())
    except ValueError:  # a built-in such as dict, which has no signature
        return []


def _is_annotated(parameter: inspect.Parameter, cls: type) -> bool:
    return any(_is_class(arm, cls) for arm in members(parameter.annotation))


def _is_class(hint: Any, cls: type) -> bool:
    hint = get_origin(hint) or hint
    return isinstance(hint, type) and issubclass(hint, cls)


def _refuse_foreign(parameter: inspect.Parameter) -> None:
    """What the old framework would supply must not become the model's to fill."""
    markers = parameter.default, *peeled(parameter.annotation)[1]
    arms = [get_origin(arm) or arm for arm in members(parameter.annotation)]
    for cls in (*arms, *map(type, markers)):
        if isinstance(cls, type) and f"{cls.__module__}.".startswith(_FRAMEWORKS):
            origin = f"{cls.__module__}'s {cls.__name__}"
            raise unsupported(
                f"The parameter {parameter.name!r}, with {origin},",
                "Import that name from arbormcp.compat",
            )
