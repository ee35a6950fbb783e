"""Inspects the functions and callable objects that users hand us."""

import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def is_async(function: Function) -> bool:
    """Whether it is an `async def`, or an object whose `__call__` is one."""
    if inspect.iscoroutinefunction(function):
        return True
    return inspect.iscoroutinefunction(type(function).__call__)


def label(function: object) -> str:
    """Its name, for an error message."""
    return getattr(function, "__qualname__", None) or type(function).__qualname__
