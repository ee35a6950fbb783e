"""A ported function, made ready to be called with what a client sent."""

import inspect
from collections.abc import Awaitable, Collection
from typing import Any

import arbormcp
from arbormcp._support.callables import Function

from . import _checks as checks
from ._context import Context
from ._dialect import Dialect
from ._errors import InvalidSignature
from ._injection import HandlerRun, Supplier, Suppliers, takes_context
from ._records import is_sdk_type
from ._refusals import QUESTIONS, refuse, unsupported
from ._signatures import (
    EMPTY,
    as_async,
    code_of,
    members,
    name_of,
    peeled,
    signature_of,
)

CONTEXT = "_arbormcp_context"
"""The name under which arbormcp's own handler takes the context."""

_PLAIN = (str, int, float, bool)
_NATIVE_MARKER = type(arbormcp.Depends(dict))


class PortedFunction:
    """Sorts a function's parameters into the caller's and the server's.

    Raises DefinitionError for a function that cannot be served.
    """

    def __init__(
        self,
        function: Function,
        dialect: Dialect,
        *,
        threaded: bool = True,
        excluded: Collection[str] = (),
    ) -> None:
        self.name = name_of(function)
        signature = signature_of(function)
        self.returns = signature.return_annotation
        self.quoted = _quoted_hints(function) if dialect.misreads_quoted_hints else []
        """Where the framework takes a hint written as text for an unknown type."""
        self.parameters: list[inspect.Parameter] = []
        """Those that the caller sends."""
        self.native_parameters: list[inspect.Parameter] = []
        """Those with an `arbormcp.Depends`, which the core supplies."""
        self.takes_rest = False
        self._is_wrapped = _is_wrapped(function)
        self._suppliers: dict[str, Supplier] = {}
        self._context_name: str | None = None
        self._function = as_async(function, threaded=threaded and dialect.uses_threads)

        suppliers = Suppliers(dialect, signature.parameters)
        bound = getattr(function, "keywords", ())  # by a partial
        for parameter in signature.parameters.values():
            if parameter.name not in bound and parameter.name not in excluded:
                self._sort(parameter, suppliers)
        self.without_injection: Function | None = None
        """The async function, if it needs nothing but the caller's arguments."""
        if not (self._context_name or self._suppliers or self.native_parameters):
            self.without_injection = self._function
        has_context = bool(self._context_name or self._suppliers)
        for what, advice in checks.used_by(code_of(function), has_context=has_context):
            refuse(unsupported(f"{self.name}: {what}", advice))
        if any(
            is_sdk_type(arm, "InputRequiredResult") for arm in members(self.returns)
        ):
            refuse(
                unsupported(f"{self.name}: returning InputRequiredResult", QUESTIONS)
            )

    def call(self, context: Context, arguments: dict[str, Any]) -> Awaitable[Any]:
        """Run the function with checked arguments, to which it adds the rest."""
        if self._context_name is not None:
            arguments[self._context_name] = context
        if self._suppliers:
            return self._call_supplied(HandlerRun(context, arguments))
        return self._function(**arguments)  # type: ignore[no-any-return]

    def plain_types(self) -> dict[str, type] | None:
        """Each parameter's class, if pydantic would only hand back values of those."""
        if self._is_wrapped:  # A wrapper can tell in which order they come.
            return None
        for parameter in self.parameters:
            if parameter.annotation not in _PLAIN:
                return None
            default = parameter.default  # which may be a `Field` with constraints
            if not (default is EMPTY or default is None or type(default) in _PLAIN):
                return None
        return {parameter.name: parameter.annotation for parameter in self.parameters}

    def declare(self, handler: Function) -> Function:
        """Give arbormcp's handler a signature that asks for what is needed."""
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter(CONTEXT, keyword, annotation=arbormcp.Context),
            *(parameter.replace(kind=keyword) for parameter in self.native_parameters),
            inspect.Parameter("_arbormcp_sent", inspect.Parameter.VAR_KEYWORD),
        ]
        vars(handler)["__signature__"] = inspect.Signature(parameters)
        handler.__name__ = handler.__qualname__ = self.name
        return handler

    def take_native(self, sent: dict[str, Any]) -> dict[str, Any]:
        """Remove from `sent` what the core supplied, and give that."""
        return {one.name: sent.pop(one.name) for one in self.native_parameters}

    async def _call_supplied(self, run: HandlerRun) -> Any:
        async with run.cleanup:
            values = {name: await one(run) for name, one in self._suppliers.items()}
            return await self._function(**run.arguments, **values)

    def _sort(self, parameter: inspect.Parameter, suppliers: Suppliers) -> None:
        if parameter.kind is parameter.VAR_KEYWORD:
            self.takes_rest = True
            return
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise InvalidSignature(
                f"{self.name}: {parameter.name!r} cannot be passed by name."
            )
        markers = parameter.default, *peeled(parameter.annotation)[1]
        if any(map(_is_native_dependency, markers)):
            self.native_parameters.append(parameter)
        elif takes_context(parameter) and self._context_name is None:
            self._context_name = parameter.name
        elif supplier := suppliers.supplier(parameter):
            self._suppliers[parameter.name] = supplier
        else:
            self.parameters.append(parameter)


def _is_wrapped(function: Function) -> bool:
    """Whether it may be a wrapper that reports the signature of another function."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return True
    return hasattr(function, "__wrapped__") or hasattr(function, "__signature__")


def _quoted_hints(function: Function) -> list[str]:
    written = getattr(code_of(function), "__annotations__", {})
    return [name for name, hint in written.items() if isinstance(hint, str)]


def _is_native_dependency(marker: Any) -> bool:
    """arbormcp's `Depends`, or FastAPI's, which the core supplies or refuses."""
    if isinstance(marker, _NATIVE_MARKER):
        return True
    return type(marker).__module__.startswith("fastapi.")
