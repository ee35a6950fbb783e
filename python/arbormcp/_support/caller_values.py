"""Settings that differ for each caller: functions of the request's `Context`.

A mounted server and an OpenAPI import take these in place of fixed headers and
credentials. What such a function gives is taken for a secret, and masked in logs.
"""

from collections.abc import Callable, Mapping
from inspect import isawaitable
from typing import Any

import anyio

from arbormcp._log.redaction import touch_secrets
from arbormcp._wire.errors import ToolError

from .callables import is_async, label

OfCaller = Callable[[Any], Any]
"""A plain or async function of the `Context`."""

CallerValues = Mapping[str, Any] | OfCaller
"""A mapping whose values may be such functions, or one that gives the whole mapping."""


class NotConnected(ToolError):
    """Raised by such a function when the caller has to connect an account first.

    `message` says what is missing, and `url` is the page on which to supply it. Where
    the user cannot be asked to open that, the model reads both as the tool's error.
    """

    def __init__(self, message: str, url: str) -> None:
        super().__init__(
            f"{message} The call did not run. Ask the user to open {url} and then "
            "call again."
        )
        self.message = message
        self.url = url


def depends_on_caller(given: object) -> bool:
    """Whether `given` is a function, or a mapping with one among its values."""
    if isinstance(given, Mapping):
        return any(map(callable, given.values()))
    return callable(given)


async def value_for(given: Any, context: object) -> Any:
    """`given` itself or, if it is a function, what it gives for this caller."""
    if not callable(given):
        return given
    if is_async(given):
        value = await given(context)
    else:
        value = await anyio.to_thread.run_sync(given, context, abandon_on_cancel=True)
        if isawaitable(value):  # from a lambda around an async function
            value = await value
    # The caller's id is no secret, and the logs and the audit trail need it.
    principal = getattr(context, "principal", None)
    _mask(value, principal.id if principal else "")
    return value


async def values_for(given: CallerValues, context: object) -> dict[str, Any]:
    """The mapping for this caller, without the entries whose value is None.

    Raises `TypeError` if a function for the whole mapping gives something else.
    """
    mapping = await value_for(given, context) if callable(given) else given
    if mapping is None:
        return {}
    if not isinstance(mapping, (dict, Mapping)):  # The first is the quick one.
        got = type(mapping).__name__
        raise TypeError(f"{label(given)} must return a mapping or None, not {got}.")
    values = {}
    for name, entry in mapping.items():
        value = await value_for(entry, context) if callable(entry) else entry
        if value is not None:
            values[name] = value
    return values


def _mask(value: object, caller: str) -> None:
    if isinstance(value, str):
        # The token of `Bearer TOKEN` can turn up without its scheme.
        texts = value.strip(), value.strip().rpartition(" ")[2]
        touch_secrets([text for text in texts if text != caller])
    elif isinstance(value, (dict, Mapping)):
        for item in value.values():
            _mask(item, caller)
    elif isinstance(value, list | tuple):
        for item in value:
            _mask(item, caller)
