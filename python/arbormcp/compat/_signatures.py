"""Reading and calling a ported function."""

import functools
import inspect
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import anyio.to_thread

from arbormcp._support.callables import Function, is_async

from ._errors import InvalidSignature

EMPTY = inspect.Parameter.empty


def underlying(function: Any) -> Any:
    """The function that holds the name and the docstring."""
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return function


def name_of(function: Any) -> str:
    """The name that a component gets by default."""
    function = underlying(function)
    return getattr(function, "__name__", type(function).__name__)


def code_of(function: Any) -> Any:
    """The innermost function, whose globals give its annotations their meaning."""
    function = inspect.unwrap(underlying(function))
    if inspect.isroutine(function) or inspect.isclass(function):
        return function
    return type(function).__call__


def signature_of(function: Function) -> inspect.Signature:
    """With its annotations evaluated. Raises InvalidSignature for an unknown name."""
    signature = inspect.signature(function)
    names = getattr(code_of(function), "__globals__", {})

    def evaluated(hint: Any) -> Any:
        holder = SimpleNamespace(__annotations__={"hint": hint})
        return get_type_hints(holder, names, include_extras=True)["hint"]

    try:
        parameters = [
            parameter.replace(annotation=evaluated(parameter.annotation))
            for parameter in signature.parameters.values()
        ]
        returned = evaluated(signature.return_annotation)
    except NameError as error:
        raise InvalidSignature(
            f"{name_of(function)}: an annotation cannot be evaluated: {error}."
        ) from None
    return signature.replace(parameters=parameters, return_annotation=returned)


def peeled(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """The type itself, and what `Annotated` says of it."""
    if get_origin(hint) is Annotated:
        return hint.__origin__, hint.__metadata__
    if type(hint).__name__ == "TypeAliasType":
        return peeled(hint.__value__)
    return hint, ()


def members(hint: Any) -> list[Any]:
    """The arms of a union, or else the type alone."""
    hint = peeled(hint)[0]
    if get_origin(hint) in (Union, UnionType):
        return [member for arm in get_args(hint) for member in members(arm)]
    return [hint]


def as_async(function: Function, *, threaded: bool) -> Function:
    """An async function that calls `function` where its framework would.

    The threads are anyio's, since ported code returns to the loop through
    `anyio.from_thread`. A cancelled call leaves its thread to finish.
    """
    if is_async(function):
        return function

    async def call(**arguments: Any) -> Any:
        if threaded:
            bound = functools.partial(function, **arguments)
            value = await anyio.to_thread.run_sync(bound, abandon_on_cancel=True)
        else:
            value = function(**arguments)
        if inspect.isawaitable(value):
            return await value
        if inspect.isasyncgen(value):
            return [item async for item in value]
        if inspect.isgenerator(value):
            return list(value)
        return value

    return call
