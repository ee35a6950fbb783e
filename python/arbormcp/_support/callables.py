"""Questions about users' callables that several floors ask."""

import inspect
from collections.abc import Callable
from typing import Any


def is_async(function: Callable[..., Any]) -> bool:
    """Whether it is an `async def`, or an object whose `__call__` is one."""
    if inspect.iscoroutinefunction(function):
        return True
    return inspect.iscoroutinefunction(type(function).__call__)


def label(function: object) -> str:
    """Its name, for an error message."""
    return getattr(function, "__qualname__", None) or type(function).__qualname__
