"""Finds what a callable declares, through partials, decorators and postponed annotations."""

import builtins
import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType, FunctionType
from typing import Any

from arbormcp._wire.errors import DefinitionError


def underlying(function: Any) -> Any:
    """The plain function that holds the annotations and the docstring."""
    while True:
        if hasattr(function, "__wrapped__"):
            function = inspect.unwrap(function)
        if type(function) is FunctionType:
            return function
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif inspect.isroutine(function) or inspect.isclass(function):
            return function
        else:
            function = type(function).__call__


def name_of(function: Any) -> str:
    return f"{underlying(function).__qualname__.rpartition('<locals>.')[2]}()"


def docstring_of(function: Any) -> str | None:
    if isinstance(function, functools.partial):
        return vars(function).get("__doc__") or docstring_of(function.func)
    own: str | None = function.__doc__
    return (
        own
        if own and inspect.isroutine(function)
        else underlying(function).__doc__ or own
    )


def return_annotation(function: Any) -> Any:
    if (
        sys.version_info < (3, 14)
        and type(function) is FunctionType
        and not function.__dict__
    ):
        return function.__annotations__.get(
            "return", Any
        )  # the usual case needs no second signature
    signature = signature_of(function)
    return (
        Any
        if signature.return_annotation is signature.empty
        else signature.return_annotation
    )


def signature_of(function: Any) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def scope_of(owner: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The globals and locals that the annotations of a function or class were written among."""
    module = sys.modules.get(getattr(owner, "__module__", ""))
    outer = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
    names: dict[str, Any] = {}
    if "." in (qualname := getattr(owner, "__qualname__", "")):
        frame: FrameType | None = sys._getframe()
        while frame:  # an enclosing function or class body that is still running
            if frame.f_globals is outer and qualname.startswith(
                frame.f_code.co_qualname + "."
            ):
                names = dict(frame.f_locals) | names
            frame = frame.f_back
        if isinstance(cls := (outer | names).get(qualname.split(".")[-2]), type):
            names |= {
                name: value
                for name, value in vars(cls).items()
                if isinstance(value, type)
            }
        # A method called `list` or `date` must not hide the type.
        names = {
            k: v
            for k, v in names.items()
            if not (inspect.isfunction(v) and (k in outer or k in vars(builtins)))
        }
        for index, cell in enumerate(getattr(owner, "__closure__", None) or ()):
            with suppress(ValueError):  # not assigned yet
                names[owner.__code__.co_freevars[index]] = cell.cell_contents
    return outer, names | {
        variable.__name__: variable
        for variable in getattr(owner, "__type_params__", ())
    }


@contextmanager
def declaring(where: str) -> Iterator[None]:
    """Turns what a bad annotation raises into a DefinitionError."""
    try:
        yield
    except NameError as error:
        raise DefinitionError(
            f"{where}: cannot resolve the annotation: {error}. Define or import that name before this "
            "declaration, outside `if TYPE_CHECKING`."
        ) from None
    except (TypeError, ValueError, SyntaxError, AttributeError) as error:
        raise DefinitionError(f"{where}: {error}") from None
