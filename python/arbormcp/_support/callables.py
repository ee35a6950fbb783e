"""Inspects the functions and callable objects that users hand us."""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any

Function = Callable[..., Any]

_USUAL_VALUES = frozenset({str, int, float, bool, type(None), list, dict})


def is_async(function: Function) -> bool:
    """Whether it is an `async def`, or an object whose `__call__` is one."""
    if inspect.iscoroutinefunction(function):
        return True
    return inspect.iscoroutinefunction(type(function).__call__)


def is_coroutine(value: object) -> bool:
    """Asks only its class, so that a lazy proxy is not made to load."""
    cls = type(value)
    return cls not in _USUAL_VALUES and issubclass(cls, Coroutine)


def label(function: object) -> str:
    """Its name, for an error message."""
    return getattr(function, "__qualname__", None) or type(function).__qualname__
